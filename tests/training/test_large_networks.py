"""What makes the step of a large network lean: frozen matrices are fed, and work that the loss ignores is left out."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxloom
from onnxloom.estimators import TrainingError
from onnxloom.executable import arenas
from onnxloom.opset.prepare import prepare_model
from onnxloom.passes.prune import prune
from onnxloom.training.loss import objective
from onnxloom.training.model.frozen import with_fed_matrices
from support.training import classifier, encoder_model, normal, parse, regressor, sentences

SQRT_2 = np.float32(np.sqrt(2))
NUMBERS = {"half": 0.5, "unit": 1, "three": 3, "cubic": 0.044715, "slope": np.sqrt(2 / np.pi), "root": SQRT_2}
ACTIVATIONS = {
    "erf": "d = Div(h, root)  f = Erf(d)  g = Add(f, unit)  m = Mul(h, g)  a = Mul(m, half)",
    "tanh": """m = Mul(h, half)  c = Pow(h, three)  d = Mul(c, cubic)  i = Add(h, d)  j = Mul(slope, i)  f = Tanh(j)
        g = Add(unit, f)  a = Mul(m, g)""",
    "no gelu": "d = Div(h, three)  f = Erf(d)  g = Add(f, unit)  m = Mul(h, g)  a = Mul(m, half)",
    "two sources": "d = Div(h, root)  f = Erf(d)  g = Add(f, unit)  m = Mul(states, g)  a = Mul(m, half)",
}


def step_graph(estimator):
    (stepper,) = estimator._tuner._steppers.values()
    return next(iter(stepper._functions.values())).session._parsed.graph


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("place", [0, -1, 1])
def test_a_step_with_whole_gelus_and_one_token_is_the_plain_step(monkeypatch, activation, place):
    ending = f"""h = MatMul(states, inner)  {ACTIVATIONS[activation]}  r = Add(a, states)
        n = LayerNormalization(r, gain)  token = Gather<axis=1>(n, place)  y = MatMul(token, last)"""
    weights = {"inner": normal(6, 6, seed=2), "gain": normal(6), "last": normal(6, 2), "place": np.array(place)}
    model = encoder_model(ending, "float[N,2] y", **weights, **{k: np.float32(v) for k, v in NUMBERS.items()})
    monkeypatch.setattr("onnxloom.training.fitting.stepper._LARGEST_SCANNED", 0)

    def trained():
        return classifier(model, learning_rate=0.1, optimizer="sgd").partial_fit(*sentences(5, 7))

    lean = trained()
    monkeypatch.setattr(objective, "with_whole_gelus", lambda graph: graph)
    monkeypatch.setattr(objective, "with_read_token_only", lambda graph: graph)
    for name, value in trained().trained_coef_.items():
        np.testing.assert_allclose(lean.trained_coef_[name], value, atol=1e-5)
    graph = step_graph(lean)
    assert any(node.is_op("Gelu") for node in graph.nodes) == (activation in ("erf", "tanh"))
    assert (graph.producers["q"].inputs[0] == "e") == (place == 1)


@pytest.mark.parametrize("reads_mask", [False, True])
def test_one_token_is_taken_ahead_of_a_dropout_in_training_mode(monkeypatch, reads_mask):
    result = "Where(mask, dropped, states)" if reads_mask else "Add(dropped, states)"
    ending = f"""h = MatMul(states, inner)  dropped, mask = Dropout(h, ratio, training)  r = {result}
        token = Gather<axis=1>(r, place)  y = MatMul(token, last)"""
    settings = {"ratio": np.float32(0), "training": np.array(True), "place": np.array(0)}
    model = encoder_model(ending, "float[N,2] y", inner=normal(6, 6, seed=2), last=normal(6, 2), **settings)
    monkeypatch.setattr("onnxloom.training.fitting.stepper._LARGEST_SCANNED", 0)

    def trained():
        return classifier(model, learning_rate=0.1, optimizer="sgd").partial_fit(*sentences(5, 7))

    lean = trained()
    monkeypatch.setattr(objective, "with_read_token_only", lambda graph: graph)
    for name, value in trained().trained_coef_.items():
        np.testing.assert_allclose(lean.trained_coef_[name], value, atol=1e-5)
    assert (step_graph(lean).producers["q"].inputs[0] == "e") == reads_mask


# What becomes of the queries, and of the heads' scores, and whether one query is then enough.
HEADS = {
    "plain": ("apart = Reshape(asked, split)", "-1", True),
    "sizes to copy": ("apart = Reshape(asked, copying)", "3", True),
    "softmax over queries": ("apart = Reshape(asked, split)", "2", False),
    "heads before tokens": ("z = Reshape(asked, early)  apart = Transpose<perm=[0,2,1,3]>(z)", "-1", False),
}


@pytest.mark.parametrize("form", HEADS)
@pytest.mark.parametrize("place", [0, -1])
def test_the_last_attention_has_only_the_query_of_the_token_that_is_read(monkeypatch, form, place):
    queries, axis, is_one_enough = HEADS[form]
    ending = f"""asked = MatMul(states, inner)  rows = Shape<end=2>(asked)  split = Concat<axis=0>(rows, heads)
        {queries}  qs = Transpose<perm=[0,2,1,3]>(apart)
        parts = Reshape(states, split)  ks = Transpose<perm=[0,2,3,1]>(parts)  vs = Transpose<perm=[0,2,1,3]>(parts)
        scores = MatMul(qs, ks)  shares = Softmax<axis={axis}>(scores)  answers = MatMul(shares, vs)
        back = Transpose<perm=[0,2,1,3]>(answers)  found = Shape<end=2>(back)  joined = Concat<axis=0>(found, rest)
        merged = Reshape(back, joined)  again = Reshape(states, joined)  r = Add(merged, again)
        token = Gather<axis=1>(r, place)  y = MatMul(token, last)"""
    sizes = {"heads": [2, 3], "rest": [6], "copying": [0, 0, -1, 3], "early": [0, 2, -1, 3], "place": place}
    weights = {"inner": normal(6, 6, seed=2) / 3, "last": normal(6, 2)}
    model = encoder_model(ending, "float[N,2] y", **weights, **{name: np.array(own) for name, own in sizes.items()})
    monkeypatch.setattr("onnxloom.training.fitting.stepper._LARGEST_SCANNED", 0)

    def trained(engine):
        return classifier(model, learning_rate=0.1, optimizer="sgd", engine=engine).partial_fit(*sentences(5, 7))

    lean = trained("compiled" if (form, place) == ("plain", 0) else "numpy")
    monkeypatch.setattr(objective, "with_read_token_only", lambda graph: graph)
    for name, value in trained("numpy").trained_coef_.items():
        np.testing.assert_allclose(lean.trained_coef_[name], value, atol=1e-5)
    assert (step_graph(lean).producers["asked"].inputs[0] != "states") == is_one_enough


# How keys and values are made, and whether a step with one query can do without them.
PROJECTIONS = {
    "biases": ("kp = MatMul(states, wk)  kf = Add(bk, kp)  vp = MatMul(states, wv)  vf = Add(vp, bv)", True),
    "no biases": ("kf = MatMul(states, wk)  vf = MatMul(states, wv)", True),
    "residuals": ("kp = MatMul(states, wk)  kf = Add(e, kp)  vp = MatMul(states, wv)  vf = Add(vp, e)", False),
}


@pytest.mark.parametrize("form", PROJECTIONS)
def test_one_query_meets_the_weights_instead_of_keys_and_values(monkeypatch, form):
    projections, are_needless = PROJECTIONS[form]
    ending = f"""{projections}  asked = MatMul(states, inner)
        qh = Reshape(asked, split)  kh = Reshape(kf, split)  vh = Reshape(vf, split)  qs = Transpose<perm=[0,2,1,3]>(qh)
        kt = Transpose<perm=[0,2,1,3]>(kh)  ks = Transpose<perm=[0,1,3,2]>(kt)  vs = Transpose<perm=[0,2,1,3]>(vh)
        scaled = Mul(ks, half)  scores = MatMul(qs, scaled)  shares = Sigmoid(scores)  answers = MatMul(shares, vs)
        back = Transpose<perm=[0,2,1,3]>(answers)  merged = Reshape(back, joined)
        token = Gather<axis=1>(merged, place)  y = MatMul(token, last)"""
    sizes = {"split": np.array([0, 0, 2, 3]), "joined": np.array([0, 0, 6]), "place": np.array(0)}
    weights = {name: normal(6, 6, seed=seed) / 3 for seed, name in enumerate(("inner", "wk", "wv"), 2)}
    biases = {"bk": normal(6), "bv": normal(6, seed=1)} if form == "biases" else {}
    model = encoder_model(ending, "float[N,2] y", last=normal(6, 2), half=np.float32(0.5), **weights, **biases, **sizes)
    monkeypatch.setattr("onnxloom.training.fitting.stepper._LARGEST_SCANNED", 0)

    def trained(engine):
        return classifier(model, learning_rate=0.1, optimizer="sgd", engine=engine).partial_fit(*sentences(5, 7))

    lean = trained("compiled" if form == "biases" else "numpy")
    monkeypatch.setattr(objective, "with_read_token_only", lambda graph: graph)
    for name, value in trained("numpy").trained_coef_.items():
        np.testing.assert_allclose(lean.trained_coef_[name], value, atol=1e-5)
    assert step_graph(lean).producers.keys().isdisjoint(["kf", "vf"]) == are_needless


@pytest.mark.filterwarnings("ignore:The model's 1 quantized matrices")
def test_one_token_is_not_taken_among_quantized_integers(monkeypatch):
    ending = """levels, scale, zero = DynamicQuantizeLinear(states)  sums = MatMulInteger(levels, inner, zero)
        floats = Cast<to=1>(sums)  h = Mul(floats, scale)  token = Gather<axis=1>(h, place)  y = MatMul(token, last)"""
    weights = {"inner": (2 * normal(6, 6)).astype(np.int8), "last": normal(6, 2) / 9, "place": np.array(0)}
    model = encoder_model(ending, "float[N,2] y", **weights)

    def trained():
        return classifier(model, learning_rate=0.1, optimizer="sgd", engine="numpy").partial_fit(*sentences(5, 7))

    lean = trained().trained_coef_
    monkeypatch.setattr(objective, "with_read_token_only", lambda graph: graph)
    assert not np.allclose(lean["words"], normal(20, 6))
    for name, value in trained().trained_coef_.items():
        np.testing.assert_allclose(lean[name], value, atol=1e-5)


def tied_decoder():
    text = """decoder (int64[N,T] input_ids) => (float[N,T,1100] logits) {
        e = Gather(words, input_ids)  h = MatMul(e, inner)  t = Tanh(h)  logits = MatMul(t, copy)
    }"""
    words = normal(1100, 256) / 16
    return parse(text, words=words, inner=normal(256, 256) / 16, copy=np.ascontiguousarray(words.T))


def test_lora_reads_the_models_own_copy_of_each_frozen_matrix(compilations):
    model, ids = tied_decoder(), np.random.default_rng(0).integers(0, 1100, (3, 9))
    plain, compiled = (
        classifier(model, lora_rank=2, learning_rate=0.01, engine=engine).partial_fit(ids[:, :-1], ids[:, 1:])
        for engine in ("numpy", "compiled")
    )
    np.testing.assert_allclose(compiled.loss_curve_, plain.loss_curve_, rtol=1e-5)
    np.testing.assert_allclose(compiled.trained_coef_["inner.lora_B"], plain.trained_coef_["inner.lora_B"], atol=1e-4)
    stored = compiled._tuner.original.model.graph.initializers
    (stepper,) = compiled._tuner._steppers.values()
    (step,) = stepper._functions.values()
    (fed,) = step._frozen.values()
    assert np.shares_memory(fed, stored["words"]) and np.shares_memory(stored["copy"], stored["words"])
    assert max(tensor.size for tensor in step_graph(compiled).initializers.values()) < stored["inner"].size


def test_packed_weights_are_unpacked_one_after_another_in_the_backward_pass():
    product = "com.microsoft.MatMulNBits<K=16, N=16, bits=4, block_size=16>"
    text = f"""packed (float[N,16] x) => (float[N,16] y) {{
        a = MatMul(x, w)  n = LayerNormalization(a, gain)  b = {product}(n, first, scales)
        c = {product}(b, second, scales)  y = Tanh(c)
    }}"""
    first, second = np.random.default_rng(0).integers(0, 256, (2, 16, 1, 8), np.uint8)
    model = parse(text, w=normal(16, 16), gain=normal(16), first=first, second=second, scales=normal(16) / 9)
    step, feeds = with_fed_matrices(prepare_model(onnxloom.gradient(model, "w")))
    assert [*feeds] == ["first:fed", "second:fed"]
    order = [node.op_type for node in prune(step.graph).nodes if node.op_type in ("MatMulNBits", "BitShift", "MatMul")]
    assert order == ["MatMul", "MatMulNBits", "MatMulNBits", "BitShift", "MatMul", "BitShift", "MatMul", "MatMul"]


@pytest.mark.parametrize(("product", "axis"), [("MatMul(t, w)", 0), ("Gemm<transB=1, alpha=0.5>(t, w, bias)", 1)])
def test_dequantized_blocks_stay_packed_in_the_backward_pass(monkeypatch, product, axis):
    text = f"""blocks (float[N,40] x) => (float[N,40] y) {{
        h = MatMul(x, first)  t = Tanh(h)  w = DequantizeLinear<axis={axis}, block_size=16>(codes, scales, zeros)
        y = {product}
    }}"""
    rng, shape = np.random.default_rng(0), (40, 3) if axis else (3, 40)
    codes, zeros = (rng.integers(-8, 8, size, np.int8).astype(ml_dtypes.int4) for size in ((40, 40), shape))
    model = parse(text, first=normal(40, 40) / 6, codes=codes, scales=normal(*shape) / 9, zeros=zeros, bias=normal(40))
    # The packed bytes count towards a step in place, which a Scan would hide from `with_fed_matrices`.
    monkeypatch.setattr("onnxloom.training.fitting.stepper._LARGEST_SCANNED", 40 * 40)

    def trained():
        return regressor(model, weights_to_train="first", optimizer="sgd", learning_rate=0.1).partial_fit(x, x)

    x = normal(5, 40)
    packed = trained()
    (stepper,) = packed._tuner._steppers.values()
    (step,) = stepper._functions.values()
    assert [fed.dtype for fed in step._frozen.values()] == [np.uint8]
    monkeypatch.setattr(objective, "with_block_products", lambda graph: graph)
    np.testing.assert_allclose(packed.trained_coef_["first"], trained().trained_coef_["first"], atol=1e-6)


def test_a_mask_of_infinities_costs_no_forward_pass_of_its_own():
    text = """masked (int64[N,T] input_ids, bool[N,T] mask) => (float[N,T] y) {
        e = Gather(words, input_ids)  shut = Where(mask, nothing, hiding)  s = Add(e, shut)  y = Softmax(s)
    }"""
    model = parse(text, words=normal(5), nothing=np.float32(0), hiding=np.float32(-np.inf))
    x = {"input_ids": np.array([[1, 2, 3], [4, 0, 0]]), "mask": np.array([[1, 1, 0], [1, 1, 1]], bool)}
    fitted = regressor(model, learning_rate=0.1).partial_fit(x, np.eye(2, 3))
    (stepper,) = fitted._tuner._steppers.values()
    assert len(stepper._functions) == 1
    x["mask"][0] = False
    with pytest.raises(TrainingError, match="NaN or infinity"):
        fitted.partial_fit(x, np.eye(2, 3))


def test_large_tensors_are_held_once_and_come_back_as_they_were(tmp_path):
    model = tied_decoder()
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["spare"], value=model.graph.initializer[0]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(1 << 20), "unused"))
    onnx.save(model, path := tmp_path / "model.onnx")
    ids = np.arange(8).reshape(2, 4)
    for source in (path, model):
        fitted = classifier(source, learning_rate=1e-30, optimizer="sgd").partial_fit(ids, ids)
        assert len(fitted._tuner.original.data) < 2000
        assert fitted.get_trained_onnx() == pickle.loads(pickle.dumps(fitted)).get_trained_onnx() == model


def test_a_large_arena_waits_for_its_owners_next_run(monkeypatch):
    monkeypatch.setattr(arenas, "_SMALLEST_OWN", 1 << 20)
    monkeypatch.setattr(arenas, "_MOST_KEPT_BYTES", 1 << 20)
    with arenas.arenas_kept_in(own := []):
        arenas.give_back(first := arenas.take_arena(2 << 20))
        assert len(own) == 1 and not any(arena is first for arena in arenas.idle_arenas)
        assert arenas.take_arena(3 << 20) is first and not own


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("more", ["", ", zeros", ", floats", ", zeros, groups"])
def test_the_gradient_of_a_product_with_packed_weights_is_by_their_floats(bits, more):
    rng, depth, each = np.random.default_rng(0), 40, 8 // bits
    text = f"""product (float[N,T,40] x) => (float[N,T,5] y) {{
        y = com.microsoft.MatMulNBits<K=40, N=5, bits={bits}, block_size=16>(x, packed, scales{more})
    }}"""
    model = parse(
        text,
        packed=rng.integers(0, 256, (5, 3, 16 // each), np.uint8),
        scales=normal(15),
        zeros=rng.integers(0, 256, 5 * -(-3 // each), np.uint8),
        floats=normal(15, seed=1),
        groups=rng.integers(0, 3, depth, np.int32),
    )
    (matrix,) = onnxloom.InferenceSession(model, engine="numpy").run(None, {"x": np.eye(depth, dtype=np.float32)[None]})
    feeds = {"x": normal(2, 3, depth), "y_grad": normal(2, 3, 5)}
    found = onnxloom.InferenceSession(onnxloom.gradient(model, "x"), engine="numpy").run(["x_grad"], feeds)[0]
    np.testing.assert_allclose(found, feeds["y_grad"] @ matrix[0].T, rtol=1e-4, atol=1e-3)
