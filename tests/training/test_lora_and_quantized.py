"""Adapters, quantized files, and weights by the names that their authors knew."""

import pickle
import warnings

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onnxloom
from onnxloom.estimators import TrainingError, list_weights
from support.models import parse, run, run_onnxruntime
from support.training import classifier, encoder_model, initializers, normal, sentences, without_floats

X = normal(96, 16)
Y = X[:, :3].argmax(axis=1)
LORA = {"lora_rank": 4, "lora_alpha": 8, "learning_rate": 0.02, "max_iter": 15}


def network(first="a = MatMul(x, w)", **more):
    text = f"""g (float[N,16] x) => (float[N,3] y) {{
        {first}  h = Add(a, b)  r = Relu(h)  c = MatMul(r, v)  t = Tanh(c)  y = MatMul(t, u) }}"""
    weights = {"w": normal(16, 16) / 4, "b": normal(16) / 9, "v": normal(16, 16, seed=1) / 4, "u": normal(16, 3)}
    return parse(text, **{name: value for name, value in (weights | more).items() if value is not None})


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self._rest = iter([{"x": X}])

    def get_next(self):
        return next(self._rest, None)


def quantized(kind, folder):
    if kind == "4 bits":
        node = "a = com.microsoft.MatMulNBits<K=16, N=16, bits=4, block_size=16>(x, packed, scales)"
        packed = np.random.default_rng(0).integers(0, 256, (16, 1, 8), np.uint8)
        return network(node, w=None, packed=packed, scales=np.full(16, 0.05, np.float32))
    onnx.save(network(), source := folder / "in.onnx")
    if kind == "dynamic":
        quantization.quantize_dynamic(source, folder / "out.onnx", per_channel=True)
    else:
        form = quantization.QuantFormat.QOperator if kind == "operators" else quantization.QuantFormat.QDQ
        options = {"AddQDQPairToWeight": kind == "pairs"}
        quantization.quantize_static(source, folder / "out.onnx", Reader(), form, extra_options=options)
    return onnx.load(folder / "out.onnx")


@pytest.mark.parametrize(
    "first", ["a = MatMul(x, w)", "a = Gemm<transB=1, alpha=0.5>(x, w)", "f = Transpose(w)  a = MatMul(x, f)"]
)
def test_adapters_are_merged_into_float_weights(first):
    fitted = classifier(model := network(first), **LORA).fit(X, Y)
    assert list(fitted.trained_coef_) == ["w.lora_A", "w.lora_B", "v.lora_A", "v.lora_B"] and fitted.score(X, Y) > 0.9
    tuned = pickle.loads(pickle.dumps(fitted)).get_trained_onnx()
    assert without_floats(tuned) == without_floats(model)
    changes = {name: value - initializers(model)[name] for name, value in initializers(tuned).items()}
    assert not (changes["u"].any() or changes["b"].any())
    np.testing.assert_allclose(
        changes["v"], 2 * fitted.trained_coef_["v.lora_A"] @ fitted.trained_coef_["v.lora_B"], atol=1e-6
    )
    scores = np.exp(run_onnxruntime(tuned, {"x": X})[0])
    np.testing.assert_allclose(scores / scores.sum(1, keepdims=True), fitted.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("where", [{"engine": "compiled"}, {"device": "cuda"}])
@pytest.mark.parametrize("kind", ["4 bits", "dynamic", "qdq"])
def test_adapters_stay_beside_quantized_matrices(tmp_path, gpu, kind, where):
    fitted = classifier(model := quantized(kind, tmp_path), **LORA, **where).fit(X, Y)
    assert len(fitted.trained_coef_) == 4 and all(value.any() for value in fitted.trained_coef_.values())
    assert fitted.score(X, Y) > 0.85
    tuned = fitted.get_trained_onnx()
    assert (run_onnxruntime(tuned, {"x": X})[0].argmax(axis=1) == fitted.predict(X)).mean() > 0.95
    for name, value in initializers(model).items():
        assert value.dtype.kind == "f" or np.array_equal(value, initializers(tuned)[name])


@pytest.mark.parametrize("kind", ["dynamic", "qdq"])
def test_a_quantized_last_layer_is_a_head_whose_classes_a_batch_may_lack(tmp_path, kind):
    fitted = classifier(quantized(kind, tmp_path), weights_to_train="u*", lora_rank=1).partial_fit(X, Y * 0)
    assert fitted.classes_.tolist() == [0, 1, 2]


def test_adapters_with_a_head_on_chosen_matrices_are_resumed(tmp_path):
    (x, y), params = sentences(30, 5), {"head": "mean", "lora_rank": 2, "weights_to_train": "q*"}
    whole = classifier(encoder_model(), **params, max_iter=3).fit(x, y)
    assert set(whole.trained_coef_) == {"query.lora_A", "query.lora_B", "new_head.weight", "new_head.bias"}
    classifier(encoder_model(), **params, max_iter=1, checkpoint=tmp_path / "c").fit(x, y)
    resumed = classifier(encoder_model(), **params, max_iter=3).fit(x, y, resume_from=tmp_path / "c")
    assert resumed.loss_curve_ == whole.loss_curve_
    np.testing.assert_allclose(run_onnxruntime(whole.get_trained_onnx(), x)[1], whole.predict_proba(x), atol=1e-5)
    with pytest.raises(TrainingError, match="same lora_rank and lora_alpha"):
        classifier(encoder_model(), **params, lora_alpha=9).load_checkpoint(tmp_path / "c")


@pytest.mark.parametrize("kind", ["4 bits", "dynamic", "qdq", "pairs", "operators"])
def test_the_listed_weights_are_those_that_train(tmp_path, kind):
    weights = list_weights(model := quantized(kind, tmp_path))
    promised = [weight.name for weight in weights if weight.trained_by_default]
    assert not [name for name in promised if "scale" in name]
    assert sum(weight.role == "quantized" for weight in weights) == {"pairs": 0, "4 bits": 1}.get(kind, 3)
    estimator = classifier(model, learning_rate=0.03, max_iter=15)
    if not promised:
        with pytest.raises(TrainingError, match="no weight to train"):
            estimator.fit(X, Y)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "The model's")
        estimator.fit(X, Y)
    assert any("quantized matrices are not trained" in str(w.message) for w in caught) == (kind != "pairs")
    assert list(estimator.trained_coef_) == promised
    assert all((value != initializers(model)[name]).any() for name, value in estimator.trained_coef_.items())
    assert kind != "pairs" or estimator.score(X, Y) > 0.85


@pytest.mark.parametrize(
    ("settings", "scale"),
    [("", np.float32(0.01)), ("<axis=0>", [0.01, 0.02]), ("<axis=1, block_size=2>", [[0.01, 0.02], [0.02, 0.01]])],
)
def test_the_gradient_passes_through_a_pair_where_it_does_not_clip(settings, scale):
    nodes = f"q = QuantizeLinear{settings}(x, s, z)  y = DequantizeLinear{settings}(q, s, z)"
    scale = np.float32(scale)
    model = parse(f"g (float[2,4] x) => (float[2,4] y) {{ {nodes} }}", s=scale, z=np.full(scale.shape, 28, np.int8))
    x, g = np.float32([[0.3, 1.5, 1.5, -9], [-2, 0, 0.9, 9]]), normal(2, 4)
    y, by_x = run_onnxruntime(onnxloom.gradient(model, "x"), {"x": x, "y_grad": g})
    np.testing.assert_allclose(by_x, np.where(np.abs(y - x) < 0.02, g, 0), rtol=1e-5)


@pytest.mark.parametrize(
    ("integer", "real", "shape"), [("MatMulInteger", "MatMul", (5, 3)), ("ConvInteger", "Conv", (2, 3, 2, 2))]
)
def test_the_gradient_of_an_integer_product_is_that_of_its_floats(integer, real, shape):
    w, head = np.random.default_rng(0).integers(0, 256, shape, np.uint8), "g (float[2,3,4,5] x) => (float[A,B,C,D] y)"
    nodes = f"q, s, z = DynamicQuantizeLinear(x)  p = {integer}(q, w, z, zero)  c = Cast<to=1>(p)  y = Mul(c, s)"
    exact = parse(f"{head} {{ y = {real}(x, w) }}", w=w.astype(np.float32) - 100)
    feeds = {"x": normal(2, 3, 4, 5)}
    feeds["y_grad"] = normal(*run(exact, feeds)[0].shape)
    got = run(onnxloom.gradient(parse(f"{head} {{ {nodes} }}", w=w, zero=np.uint8(100)), "x"), feeds)[1]
    np.testing.assert_allclose(got, run(onnxloom.gradient(exact, "x"), feeds)[1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_tied_embedding_and_its_copy_are_one_weight(gpu, device):
    stored = encoder_model("y = MatMul(states, val_93)", "float[N,T,20] y", val_93=normal(20, 6).T)
    computed = encoder_model("t = Transpose(words)  y = MatMul(states, t)", "float[N,T,20] y")
    assert {w.name: w.alias for w in list_weights(stored) if len(w.shape) == 2 and 20 in w.shape} == {"words": "val_93"}
    x = sentences(8, 5)[0]
    got, want = (classifier(model, device=device).fit(x, x["input_ids"]) for model in (stored, computed))
    tuned = initializers(got.get_trained_onnx())
    np.testing.assert_allclose(tuned["words"], want.trained_coef_["words"], atol=1e-6)
    np.testing.assert_array_equal(tuned["val_93"], tuned["words"].T)
    older = classifier(stored).set_state(got.get_state() | {"format": 2}).get_trained_onnx()
    np.testing.assert_array_equal(initializers(older)["val_93"], initializers(stored)["val_93"])


def test_a_matrix_is_chosen_by_the_name_of_its_layer():
    model = network()
    _, add, _, second, _, last = model.graph.node
    add.input[1] = model.graph.initializer[1].name = "stem.dense.bias"
    second.name = "/blocks/blocks.0/mlp/MatMul"
    last.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'top', 'top.out', 'linear_2']")
    aliases = {weight.name: weight.alias for weight in list_weights(model) if weight.alias}
    assert aliases == {"w": "stem.dense.weight", "v": "blocks.0.mlp.weight", "u": "top.out.weight"}
    assert list(classifier(model, weights_to_train="stem.*").fit(X, Y).trained_coef_) == ["w", "stem.dense.bias"]
    adapted = classifier(model, weights_to_train="blocks.0.*", lora_rank=1).fit(X, Y)
    assert list(adapted.trained_coef_) == ["v.lora_A", "v.lora_B"]
