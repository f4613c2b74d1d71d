"""The ai.onnx.ml operators other than trees, and their expansions, against onnxruntime on seeded random nodes."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxloom
from support.expansion import run_expanded
from support.ml_nodes import NUMERIC_FAMILIES, OTHER_FAMILIES, ml_node
from support.models import assert_same, run, run_onnxruntime


@pytest.mark.parametrize("draw", NUMERIC_FAMILIES, ids=lambda draw: draw.__name__)
def test_kernel_and_expansion_agree_with_onnxruntime(draw):
    for seed in range(30):
        model, feeds = draw(np.random.default_rng(seed))
        want = run_onnxruntime(model, feeds)
        assert_same(run(model, feeds), want, 2e-4, 2e-5)
        assert_same(run_expanded(model, feeds, trainable=seed % 2), want, 2e-4, 2e-5)


@pytest.mark.parametrize("draw", OTHER_FAMILIES, ids=lambda draw: draw.__name__)
def test_kernel_agrees_with_onnxruntime(draw):
    for seed in range(40):
        model, feeds = draw(np.random.default_rng(seed))
        assert_same(run(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("draw", NUMERIC_FAMILIES, ids=lambda draw: draw.__name__)
def test_compiled_engine_agrees_with_the_kernel(draw):
    for seed in range(4):
        model, feeds = draw(np.random.default_rng(seed))
        assert_same(run(model, feeds, "compiled"), run(model, feeds), 2e-4, 2e-5)


def both_ways(model, feeds):
    got = run(model, feeds)
    assert_same(run_expanded(model, feeds), got)
    return got


def test_scaler_rounds_twice_in_float32():
    rng = np.random.default_rng(0)
    x, (offset, scale) = rng.normal(1e3, 1, (50, 4)).astype("f"), rng.normal(size=(2, 4)).astype("f")
    case = ml_node("Scaler", [x], offset=offset, scale=scale)
    for got in (run(*case), run(*case, "compiled"), run_expanded(*case)):
        np.testing.assert_array_equal(got[0], (x - offset) * scale)


def test_declared_double_output_is_honoured():
    x = np.array([[1 + 2**-40]])
    model, feeds = ml_node("LinearRegressor", [x], coefficients=[2.0])
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y0", TensorProto.DOUBLE, None))
    assert_same(both_ways(model, feeds), [2 * x], 0, 0)


@pytest.mark.parametrize(
    ("transform", "row", "want"),
    [
        ("SOFTMAX_ZERO", [0, 1, 1], [0, 0.5, 0.5]),
        ("SOFTMAX_ZERO", [0, -900, -900], [0, 0.5, 0.5]),
        ("SOFTMAX_ZERO", [0, 0, 0], [0, 0, 0]),
        ("LOGISTIC", [-900, 0, 900], [0, 0.5, 1]),
        ("PROBIT", [0.025, 0.5, 0.975], [-1.959964, 0, 1.959964]),
    ],
)
def test_post_transforms(transform, row, want):
    attributes = {"coefficients": np.eye(3).ravel(), "targets": 3, "post_transform": transform}
    got = both_ways(*ml_node("LinearRegressor", [np.array([row], "f")], **attributes))
    assert_same(got, [np.array([want], "f")])


def test_linear_classifier_with_one_margin():
    attributes = {"coefficients": [1.0], "intercepts": [-1.0], "classlabels_ints": [4, 5]}
    got = both_ways(*ml_node("LinearClassifier", [np.array([[0], [3]], "f")], 2, **attributes))
    assert_same(got, [np.array([4, 5]), np.array([[1, -1], [-2, 2]], "f")])


def test_rbf_keeps_its_accuracy_far_from_the_origin():
    attributes = {"kernel_type": "RBF", "kernel_params": [1.0, 0, 0], "coefficients": [1.0], "rho": [0.0]}
    case = ml_node("SVMRegressor", [np.array([[1e6 + 1]], "f")], n_supports=1, support_vectors=[1e6], **attributes)
    assert_same(both_ways(*case), [np.exp(np.array([[-1]], "f"))])


def test_one_hot_of_nan_and_of_many_categories():
    got = both_ways(*ml_node("OneHotEncoder", [np.array([np.nan, 299.5, 0, 1e30], "f")], cats_int64s=range(300)))
    assert np.argwhere(got[0]).tolist() == [[1, 299], [2, 0]]


@pytest.mark.parametrize("x", [[np.nan], [-0.0], [np.nan, -0.0, 2, 3]])
def test_label_encoder_of_tensors(x):
    tensors = {"keys": np.array([0, np.nan, 2, 2]), "values": np.arange(4, dtype="i2"), "default": np.array([9], "i2")}
    attributes = {f"{name}_tensor": numpy_helper.from_array(value) for name, value in tensors.items()}
    want = [1 if np.isnan(value) else {0: 0, 2: 3}.get(value, 9) for value in x]
    assert_same(run(*ml_node("LabelEncoder", [np.array(x)], opset=4, **attributes)), [np.array(want, "i2")])


def map_model(op_type, key, value, **attributes):
    model, _ = ml_node(op_type, [np.zeros(1)], **attributes)
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, [])))
    return model


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
@pytest.mark.parametrize(
    ("cast_to", "values", "padding"),
    [("TO_FLOAT", [-1.5, 2.5], 0), ("TO_INT64", [-1, 2], 0), ("TO_STRING", ["-1.500000", "2.500000"], "0")],
)
def test_cast_map(form, cast_to, values, padding):
    model = map_model("CastMap", TensorProto.INT64, TensorProto.FLOAT, cast_to=cast_to, map_form=form, max_map=3)
    want = values if form == "DENSE" else [values[0], padding, values[1]]
    assert run(model, {"x0": {2: 2.5, 0: -1.5}})[0].tolist() == [want]


def test_dict_vectorizer_takes_a_map_or_a_batch():
    model = map_model("DictVectorizer", TensorProto.STRING, TensorProto.DOUBLE, string_vocabulary=["b", "a"])
    assert_same(run(model, {"x0": {"a": 2, "unknown": 5}}), [np.array([[0.0, 2]])])
    assert_same(run(model, {"x0": [{"a": 2}, {}, {"b": 3}]}), [np.array([[0.0, 2], [0, 0], [3, 0]])])


ROWS = np.ones((2, 3), "f")
SVC = {"classlabels_ints": [0, 1], "vectors_per_class": [1, 1], "support_vectors": [1.0] * 6, "rho": [0.0]}


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (ml_node("Scaler", [ROWS], offset=[1.0] * 3, scale=[1.0] * 2), "scale has 2 entries"),
        (ml_node("Scaler", [ROWS[:, :1]], offset=[1.0] * 3, scale=[1.0] * 3), "3"),
        (ml_node("Normalizer", [ROWS], norm="L3"), "norm"),
        (ml_node("Imputer", [ROWS]), "exactly one"),
        (ml_node("LinearRegressor", [ROWS], coefficients=[1.0] * 3, targets=2), "coefficients"),
        (ml_node("LinearRegressor", [ROWS], coefficients=[1.0] * 4), "4"),
        (ml_node("SVMClassifier", [ROWS], 2, coefficients=[1.0] * 3, **SVC), "coefficients"),
        (ml_node("SVMClassifier", [ROWS], 2, coefficients=[1.0] * 2, prob_a=[1.0], **SVC), "prob_b"),
        (ml_node("OneHotEncoder", [np.array(["b"], object)], cats_strings=["a"], zeros=0), "'b' is unknown"),
        (ml_node("OneHotEncoder", [np.array([1])], cats_strings=["a"]), "string"),
        (ml_node("LabelEncoder", [np.array([1])], keys_int64s=[1, 2], values_int64s=[1]), "values"),
        (ml_node("ArrayFeatureExtractor", [ROWS, np.array([3])]), "3"),
        (ml_node("ZipMap", [ROWS], classlabels_int64s=[0, 1]), "2"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0].graph.name,
)
def test_refusals_name_their_cause(case, cause):
    with pytest.raises(onnxloom.OnnxLoomError, match=cause):
        run(*case)
