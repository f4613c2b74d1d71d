"""extract, optimize, to_float64 and to_python."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxloom
from support.cases import CASES
from support.inspection import HOSTILE, case_model, hostile_model, loop_feeds, looping, run_script
from support.models import assert_same, parse, run, run_onnxruntime

X = np.float32([[1, -2], [3, 4]])
BRANCHING = """g (float[N,2] x, float[N,2] z) => (float[N,1] y) {
    h = Mul(x, w)  left, right = Split<axis = 1, num_outputs = 2>(h)  sum = Add(left, right)
    top = ReduceMax(z, axis)  y = Add(sum, top) }"""


def branching():
    return parse(BRANCHING, w=np.float32([2, 3]), axis=[1])


def signature(model):
    return [onnxloom.describe(info)["name"] + ": " + onnxloom.describe(info)["type"] for info in model.graph.input]


def test_a_part_takes_only_what_it_needs():
    part = onnxloom.extract(branching(), outputs="left")
    onnx.checker.check_model(part, full_check=True)
    assert signature(part) == ["x: float32[N,2]"] and [tensor.name for tensor in part.graph.initializer] == ["w"]
    assert run_onnxruntime(part, {"x": X})[0].tolist() == [[2], [6]]


def test_a_cut_at_one_output_of_a_node_keeps_the_others():
    part = onnxloom.extract(branching(), inputs=["left"], outputs=["sum"])
    assert signature(part) == ["left: float32[N,1]", "x: float32[N,2]"]
    assert run_onnxruntime(part, {"left": np.float32([[100], [200]]), "x": X})[0].tolist() == [[94], [212]]


def test_a_weight_can_become_an_input():
    part = onnxloom.extract(branching(), inputs=["w"], outputs=["h"])
    assert_same(run(part, {"w": np.float32([0, 1]), "x": X}), [X * np.float32([0, 1])])


def test_a_part_keeps_what_its_subgraphs_read():
    assert_same(run(onnxloom.extract(looping(), outputs=["y"]), loop_feeds(2)), [np.float32([98, 198])])


def test_bad_cuts_are_explained():
    for model, outputs, message in (
        (branching(), ["lefty"], "no value 'lefty'. Close names: 'left'"),
        (looping(), ["t"], "inside a subgraph"),
        (looping(), [], "at least one output"),
    ):
        with pytest.raises(onnxloom.ModelError, match=message):
            onnxloom.extract(model, outputs=outputs)


def test_optimize_folds_and_merges():
    model = parse(
        "g (float[2,2] x) => (float[2,2] y) { k = Sqrt(w) a = Mul(x, k) b = Mul(x, k) y = Add(a, b) dead = Neg(x) }",
        w=np.float32(4),
    )
    small = onnxloom.optimize(model)
    assert [node.op_type for node in small.graph.node] == ["Mul", "Add"]
    assert_same(run_onnxruntime(small, {"x": X}), [4 * X])


def test_an_old_file_may_gain_constants():
    model = parse("g (float[2,2] x, float w) => (float[2,2] y) { k = Sqrt(w) y = Mul(x, k) }", 8, w=np.float32(4))
    model.ir_version = 3
    small = onnxloom.optimize(model)
    onnx.checker.check_model(small, full_check=True)
    assert len(small.graph.node) == 1


def test_float64_keeps_what_float32_loses():
    model = parse("""g (float[1] x, int64[1] n) => (float[1] y) {
        zero = ConstantOfShape(n)  one = Constant<value_floats = [1.0]>()  count = Cast<to = 1>(n)
        a = Sum(x, zero, one)  y = Sub(a, count) }""")
    wide, feeds = onnxloom.to_float64(model), {"x": np.array([2.0**-40]), "n": np.array([1])}
    onnx.checker.check_model(wide, full_check=True)
    assert run(model, feeds)[0] == 0
    assert_same(run_onnxruntime(wide, feeds), [feeds["x"]], 0, 0)


@pytest.mark.parametrize("name", ["linear_svc", "nusvr_sigmoid", "lda_opset12", "gb_binary"])
def test_widened_ml_models_run_in_onnxruntime(name):
    model, feeds, answers = case_model(CASES / "exports" / name)
    wide = onnxloom.to_float64(model)
    assert wide.graph.input[0].type.tensor_type.elem_type == TensorProto.DOUBLE
    assert not {node.op_type for node in wide.graph.node} & {"Scaler", "LinearClassifier", "SVMRegressor"}
    assert onnxloom.compare(wide, feeds, engines=["onnxruntime"], expected=answers).ok


def test_a_scaler_computes_in_float64():
    model = parse("g (float[1,1] x) => (float[1,1] y) { y = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(x) }")
    assert_same(run(onnxloom.to_float64(model), {"x": [[1 + 2.0**-40]]}), [[[2.0**-39]] * np.ones((1, 1))], 0, 0)


def test_an_input_that_must_stay_float32_is_cast_back():
    model = parse('g (float[2,2] x) => (float[2,4] y) { y = Resize(x, "", scales) }', scales=np.float32([1, 2]))
    onnx.checker.check_model(wide := onnxloom.to_float64(model), full_check=True)
    assert_same(run(wide, {"x": X}), [X.repeat(2, axis=1).astype(np.float64)])


@pytest.mark.parametrize("turns", [0, 3])
def test_a_script_runs_loops_and_branches(turns):
    model = looping()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    source = onnxloom.to_python(model)
    assert "t = op.Sub(s, one)  # float32[2]  step" in source
    assert_same(run_script(source, loop_feeds(turns)), run(model, loop_feeds(turns)), 0, 0)


def test_names_stay_text_in_a_script():
    model, feeds = hostile_model()
    source = onnxloom.to_python(model)
    assert "\x1b" not in source
    assert_same(run_script(source, feeds), [np.tile(np.arange(1, 21, dtype="f"), (2, 1)), np.array(HOSTILE, object)])


def test_a_script_keeps_odd_numbers_exactly():
    odd = np.float32([np.nan, -np.inf, -0.0, 1e-45, 0.1, 3.4028235e38])
    (got,) = run_script(onnxloom.to_python(parse("g () => (float[6] y) { y = Identity(w) }", w=odd)), {})
    assert got.tobytes() == odd.tobytes()


def test_a_script_of_the_first_format_still_runs():
    source = (Path(__file__).parent.parent / "fixtures/to_python_format_1.txt").read_text()
    model, feeds, _ = case_model(CASES / "exports/knn_classifier_scan")
    assert_same(run_script(source, feeds), run(model, feeds))
    with pytest.raises(onnxloom.OnnxLoomError, match="newer onnxloom"):
        run_script(source.replace("Stored(1,", "Stored(2,"), feeds)
