"""Where the specification is silent, or a file is harmlessly invalid, the answer is onnxruntime's."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxloom
from onnxloom.graph import save
from support.models import assert_same, parse, run, run_onnxruntime, single_node
from support.native import check_native, normal

X = {"x": normal(3, 4)}


def check(model, feeds):
    want = run_onnxruntime(model, feeds)
    for engine in ("numpy", "compiled"):
        assert_same(run(model, feeds, engine), want, 1e-4, 1e-5)
    return want


@pytest.mark.parametrize(("node", "imported"), [("com.microsoft.Gelu", 0), ("ai.onnx.ml.Binarizer", 0), ("Relu", 1)])
def test_a_domain_that_is_not_imported(node, imported):
    model = parse(f"g (float[3, 4] x) => (float[3, 4] y) {{ y = {node}(x) }}")
    model.opset_import.sort(key=model.opset_import[imported].__ne__)
    del model.opset_import[1:]
    check(model, X)
    assert_same(run(onnxloom.optimize(model), X), run(model, X))


def test_an_initializer_may_be_repeated_with_the_same_contents():
    w = np.float32([1, 2, np.nan, 4])
    model = parse("g (float[3, 4] x) => (float[3, 4] y) { y = Add(x, w) }", w=w)
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    check(model, X)
    model.graph.initializer.append(numpy_helper.from_array(-w, "w"))
    with pytest.raises(onnxloom.ModelError, match="more than once"):
        run(model, X)


def test_a_stash_type_of_zero():
    check(*single_node("LayerNormalization", [normal(3, 4), normal(4)], stash_type=0))


@pytest.mark.parametrize("start", ["count, go", 'count, ""', '"", go', '"", ""'])
def test_a_loop_body_that_declares_vectors(start):
    """With neither a count nor a condition, the body's condition ends it."""
    model = parse(
        f"""g (float[3, 4] x) => (float[?, 4] y, float[?, ?] flags) {{
            y, flags = Loop({start}, x) <body = b
                (int64[1] i, bool[1] c, float[?, 4] kept) => (bool[1] d, float[?, 4] more, float[?] flag) {{
                row = Gather(x, i)
                more = Concat<axis = 0>(kept, row)
                d = Less(i, two)
                flag = Cast<to = 1>(c)
            }}>
        }}""",
        count=3,
        go=[True],
        two=2,
    )
    assert check(model, X)[0].shape == (6, 4)


def test_a_scalar_fed_as_a_vector():
    model = parse("g (float[3, 4] x, int64 k) => (y) { y = Gather(x, k) }")
    session = onnxloom.InferenceSession(model)
    for k in (np.array(1), np.array([1]), np.array(2)):
        assert_same(session.run(None, X | {"k": k}), check(model, X | {"k": k}))
    with pytest.raises(onnxloom.FeedError, match="rank must be 0"):
        session.run(None, X | {"k": np.array([1, 2])})


def test_empty_axes_squeeze_all():
    model, feeds = single_node("Squeeze", [normal(1, 4, 1)], 11)
    model.graph.node[0].attribute.add(name="axes", type=onnx.AttributeProto.INTS)
    check(model, feeds)
    check(*single_node("Squeeze", [normal(1, 4, 1), np.zeros(0, np.int64)], constants=[1]))


@pytest.mark.parametrize("height", [1, 2, 3])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"n_outputs": 2, "auto_pad": "VALID"}),
        ("LpPool", {}),
        ("AveragePool", {}),
        ("AveragePool", {"opset": 12, "pads": [1, 0, 0, 0]}),
        ("AveragePool", {"count_include_pad": 1, "pads": [1, 0, 0, 0]}),
    ],
)
def test_a_pooling_window_larger_than_its_input(op_type, attributes, height):
    model, feeds = single_node(op_type, [normal(2, 3, height, 7)], kernel_shape=[4, 2], strides=[4, 2], **attributes)
    assert check(model, feeds)[0].shape == onnxloom.infer_shapes(model)["y0"].shape == (2, 3, 1, 3)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "H"
    check(model, feeds)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        *((name, {"alpha": 1.5, "beta": 0.5}) for name in ("Affine", "ParametricSoftplus", "ScaledTanh")),
        ("ThresholdedRelu", {"alpha": 0.5}),
        ("Scale", {"scale": 1.5}),
        ("ImageScaler", {"scale": 1.5, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [2, 4]}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
    ],
)
def test_experimental_operators(op_type, attributes):
    model, feeds = single_node(op_type, [normal(2, 3, 5, 6)], 8, **attributes)
    check(model, feeds)
    check_native(model, feeds)


@pytest.mark.parametrize("dtype", [object, np.int32, np.uint64, np.float32, np.float64])
@pytest.mark.parametrize(("positive", "seed"), [(1, 0), (0, 42), (1, 2**32 - 1)])
def test_murmur_hash(dtype, positive, seed):
    texts = [["", "a", "ab", "abc"], ["abcd", "déjà vu", "b", "a longer line of text"]]
    x = np.array(texts, object) if dtype is object else np.abs(normal(2, 4) * 1e6).astype(dtype)
    check(*single_node("MurmurHash3", [x], 1, "com.microsoft", positive=positive, seed=seed))


@pytest.mark.parametrize(
    "splitting",
    [
        {"tokenexp": "."},
        {"tokenexp": r"[a-z]+|c\+\+|c#"},
        {"tokenexp": r"(?i)(c|c\+|[(|])(\+|\+\+ c#)?"},
        {"tokenexp": r"<.+?>|(a|b)+"},
        {"tokenexp": r"\p{Cyrillic}+"},
        {"tokenexp": r"[\p{Greek}\p{Han}]+|\p{^Latin}"},
        {"separators": [r"\+|\+\+ c| "]},
    ],
    ids=str,
)
def test_tokens(splitting):
    texts = np.array(["ab\ncd", "c++ c# C++ (|", "<a> <b> abba", "да, λόγος 漢字 yes"], object)
    check(*single_node("Tokenizer", [texts], 1, "com.microsoft", mark=0, mincharnum=1, pad_value="#", **splitting))


@pytest.mark.parametrize("least", [1, 3])
@pytest.mark.parametrize(
    "splitting",
    [
        *(
            {"tokenexp": pattern}
            for pattern in (
                *(r"(a|ab)+", r"(a|ab|b )*b", r"ab|b+é?a", r"é|é?a+?", r"^a|b$", r"(?P<n>a)(?i:B)", r"\b.\B", "b*"),
                *(r"\w+", r"\b\w\w+\b", r"\b\w{2,}\b", r"\b[ab]+\b", r"\b\w+", r"[ab]{2,}", r"[a ]+", r"\S+", ".+"),
                *(r"[^é]+", r"\pL\pL+", r"[[:^alpha:]]+", r"[]a]+", r"\.+", r"ab+"),
            )
        ),
        *(
            {"separators": each}
            for each in ([" ", "[.]", r"\]"], ["é"], ["b+", r"\s"], ["(a|ab)+", " "], ["(?P<n>b)a"])
        ),
    ],
    ids=str,
)
def test_tokens_of_random_texts(splitting, least):
    letters = np.random.default_rng(0).choice([*"aaabbbB1 .]\n\u00a0é漢"], (150, 12))
    texts = np.array(["".join(row) for row in letters], object)
    check(*single_node("Tokenizer", [texts], 1, "com.microsoft", mark=0, mincharnum=least, pad_value="#", **splitting))


def test_external_data_whose_length_is_given_as_zero(tmp_path):
    model = parse("g (float[3, 4] x) => (float[3, 4] y) { y = Add(x, w) }", w=normal(4))
    want, (stored,) = run(model, X), model.graph.initializer
    (tmp_path / "w.bin").write_bytes(stored.raw_data)
    onnx.external_data_helper.set_external_data(stored, "w.bin", length=0)
    stored.ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert_same(run(tmp_path / "model.onnx", X), want)


def test_compare_takes_a_model_past_the_limit_of_protobuf(monkeypatch):
    model = parse("g (float[3, 4] x) => (float[3, 999] y) { y = MatMul(x, w) }", w=normal(4, 999))
    stores, to_proto = [], save.to_proto
    monkeypatch.setattr(save, "LARGEST_INLINE_BYTES", 1000)
    monkeypatch.setattr(save, "to_proto", lambda model, store=None: stores.append(store) or to_proto(model, store))
    assert onnxloom.compare(model, X).ok
    assert stores and all(stores)


@pytest.mark.parametrize("kernel", [2, 3, 5])
def test_the_formula_of_a_pool_holds_for_inputs_smaller_than_its_window(kernel):
    model = parse(f"g (float[1, 1, H] x) => (y) {{ y = MaxPool <kernel_shape = [{kernel}], strides = [3]> (x) }}")
    inferred = onnxloom.infer_shapes(model)["y"]
    for height in range(max(kernel - 3, 0), 9):
        (y,) = run(model, {"x": np.ones((1, 1, height), np.float32)})
        assert inferred.resolve({"H": height}).shape == y.shape
