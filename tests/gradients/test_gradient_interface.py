"""What `gradient` takes, gives and refuses."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxloom
from support.cases import case_folders, case_settings, data_sets, feeds_of
from support.finite_differences import check_gradient
from support.models import assert_same, parse, run, run_onnxruntime

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.5]], np.float32)
ONES = np.ones_like(X)


def on_x(nodes, opset=21, y="float[N, 3]", **initializers):
    return parse(f"g (float[N, 3] x) => ({y} y) {{ {nodes} }}", opset, **initializers)


def names(infos):
    return [info.name for info in infos]


@pytest.mark.parametrize("folder", case_folders("gradients"), ids=lambda folder: folder.name)
def test_exports_match_pytorch_in_both_runtimes(folder):
    settings = case_settings(folder)
    result = onnxloom.gradient(folder / "model.onnx", settings["wrt"], settings["of"])
    onnx.checker.check_model(result, full_check=True)
    for inputs, expected in data_sets(folder):
        for runtime in (run, run_onnxruntime):
            got = runtime(result, feeds_of(result, inputs))[-len(expected) :]
            assert_same(got, expected, settings["rtol"], settings["atol"])


def test_the_signature_extends_the_model_and_keeps_its_symbols():
    model = on_x("y = Mul (x, w)", w=X[0])
    before = model.SerializeToString()
    result = onnxloom.gradient(model, wrt=["x", "w"], of=["y"])
    assert (names(result.graph.input), names(result.graph.output)) == (["x", "y_grad"], ["y", "x_grad", "w_grad"])
    session = onnxloom.InferenceSession(result, engine="numpy")
    assert [arg.shape for arg in session.get_inputs() + session.get_outputs()] == [["N", 3]] * 4 + [[3]]
    assert model.SerializeToString() == before


def test_of_defaults_to_the_float_outputs_and_may_name_an_inner_value():
    model = parse("g (float[N, 3] x) => (int64[1, 3] k, float[N, 3] y) { h = Neg (x) y = Exp (h) k = ArgMax (y) }")
    assert names(onnxloom.gradient(model, "x").graph.input) == ["x", "y_grad"]
    assert_same(run(onnxloom.gradient(model, "x", "h"), {"x": X, "h_grad": ONES})[-1], -ONES)


def test_names_that_are_taken():
    once = onnxloom.gradient(on_x("x_grad = Mul (x, x) y = Mul (x_grad, x)"), ["x"], ["y"])
    twice = onnxloom.gradient(once, ["x"], ["x_grad"])
    assert names(twice.graph.output) == ["y", "x_grad", "x_grad_1"]
    assert_same(run(twice, {"x": X, "y_grad": ONES, "x_grad_grad": ONES}), [X**3, 3 * X**2, 6 * X])


def test_the_result_follows_weights_that_change_afterwards():
    result = onnxloom.gradient(on_x("r = Relu (w) y = Mul (x, r)", w=X[0]), ["w"], ["y"])
    next(t for t in result.graph.initializer if t.name == "w").CopyFrom(onnx.numpy_helper.from_array(-X[0], "w"))
    assert_same(run(result, {"x": X, "y_grad": ONES})[-1], X.sum(0) * (X[0] < 0))


@pytest.mark.parametrize("rows", [(1, 4), (4, 1), (4, 4), (1, 1), (1, 0)])
@pytest.mark.parametrize("declared", [("[N, 3]", "[M, 3]"), ("[?, ?]", "[?, 3]"), ("[]", "[]")])
def test_a_size_that_turns_out_to_be_one_is_summed_over(rows, declared):
    model = parse("g (double{} a, double{} b) => (double[?, ?] y) {{ y = Mul (a, b) }}".format(*declared))
    rng = np.random.default_rng(0)
    check_gradient(model, {name: rng.normal(size=(n, 3)) for name, n in zip("ab", rows, strict=True)}, ["a", "b"])


def test_an_initializer_may_be_overridden_by_another_shape():
    model = parse("g (double[N] x, double[M] w) => (double[?] y) { y = Mul (x, w) }", w=np.ones(3))
    check_gradient(model, {"x": np.arange(3.0), "w": np.ones(1)}, ["w"])


def test_known_sizes_need_no_logic_at_run_time():
    nodes = "m = MatMul (x, w) a = Add (m, b) h = Relu (a) y = Softmax (h)"
    result = onnxloom.gradient(on_x(nodes, w=np.eye(3, dtype=np.float32), b=X[0]), ["w", "b"], ["y"])
    arithmetic = {"Add", "Sub", "Mul", "Greater", "Where", "ReduceSum", "MatMul", "Transpose", "Identity"}
    assert {node.op_type for node in result.graph.node} <= arithmetic | {"Relu", "Softmax"}


def test_a_variable_without_effect_has_a_gradient_of_zero():
    model = on_x("s = Shape (w) r = Reshape (x, s) y = Floor (r)", w=X)
    assert_same(run(onnxloom.gradient(model, ["x", "w"], ["y"]), {"x": X, "y_grad": ONES})[1:], [0 * X, 0 * X])


def test_local_functions_at_another_opset():
    model = parse(
        """g (double[N, 3] x) => (double[N, 3] y) { h = local.Bend <gain = 2.0> (x) y = local.Bend <gain = 0.5> (h) }
        <domain: "local", opset_import: ["": 11]> Bend <gain> (a) => (b) {
            e = Elu <alpha: float = @gain> (a) m = ReduceMean <axes = [1]> (e) b = Sub (e, m) }""",
        12,
    )
    check_gradient(model, {"x": X.astype(np.float64)}, ["x"], order=2)
    named = [node.name for node in onnxloom.gradient(model, ["x"]).graph.node if node.name]
    assert len(set(named)) == len(named) == 6


def test_operators_off_the_path_need_no_gradient():
    model = on_x("frozen = local.Mystery (x) y = Mul (frozen, w)", w=X[0])
    model.graph.value_info.append(helper.make_tensor_value_info("frozen", onnx.TensorProto.FLOAT, ["N", 3]))
    result = onnxloom.gradient(model, ["w"], ["y"])
    session = onnxloom.InferenceSession(result, engine="numpy", operators={("local", "Mystery"): lambda x: x * x})
    assert_same(session.run(["w_grad"], {"x": X, "y_grad": ONES}), [(X * X).sum(0)])


def test_a_branch_that_is_never_taken_needs_no_gradient():
    model = on_x(_BRANCHES.format("a = Unique (x)"), on=False)
    assert_same(run(onnxloom.gradient(model, ["x"], ["y"]), {"x": X, "y_grad": X})[-1], -X)


def test_initializers_of_the_oldest_files_stay_constants():
    model = parse("g (float[N, 3] x, float[3] w) => (float[N, 3] y) { y = Mul (x, w) }", 8, w=X[0])
    model.ir_version = 3
    result = onnxloom.gradient(model, ["w"], ["y"])
    onnx.checker.check_model(result)
    assert_same(run_onnxruntime(result, {"x": X, "y_grad": ONES})[-1], X.sum(0))


def test_half_precision_counts_do_not_overflow():
    model = parse("g (float16[N] x) => (float16 y) { y = ReduceMean <keepdims = 0> (x) }")
    feeds = {"x": np.zeros(1 << 17, np.float16), "y_grad": np.array(1024, np.float16)}
    assert_same(run(onnxloom.gradient(model, ["x"], ["y"]), feeds)[-1], np.full(1 << 17, 1 / 128, np.float16))


def test_dropout_uses_one_mask_for_the_output_and_its_gradient():
    model = on_x("y = Dropout (x, ratio, on)", ratio=np.float32(0.5), on=True)
    many = np.ones((100, 3), np.float32)
    y, by_x = run(onnxloom.gradient(model, ["x"], ["y"]), {"x": many, "y_grad": many})
    assert set(y.flat) == {0, 2}
    assert_same(by_x, y)


def test_a_long_chain_needs_no_recursion():
    model = on_x("v0 = Neg (x) " + " ".join(f"v{k + 1} = Neg (v{k})" for k in range(1500)) + " y = Neg (v1500)")
    assert_same(run(onnxloom.gradient(model, ["x"], ["y"]), {"x": X, "y_grad": X})[-1], X)


_TREE = """t = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0], nodes_nodeids = [0],
    nodes_featureids = [0], nodes_modes = ["LEAF"], nodes_values = [0.0], nodes_truenodeids = [0],
    nodes_falsenodeids = [0], target_treeids = [0], target_nodeids = [0], target_ids = [0],
    target_weights = [1.0]> (x)"""
_BRANCHES = (
    "y = If (on) <then_branch = t () => (float[] a) {{ {} }}, else_branch = e () => (float[] b) {{ b = Neg (x) }}>"
)


@pytest.mark.parametrize(
    ("operator", "nodes"),
    [
        ("Mystery", "m = local.Mystery (x) y = Add (m, x)"),
        ("Mystery", _BRANCHES.format("a = local.Mystery (x)")),
        ("TreeEnsembleRegressor", f"{_TREE} y = Add (t, x)"),
        ("QuantizeLinear", "q = QuantizeLinear (x, s) m = Max (q, q) d = DequantizeLinear (m, s) y = Add (d, x)"),
        ("DynamicQuantizeLinear", "q, r, z = DynamicQuantizeLinear (x) d = Cast <to = 1> (q) y = Add (d, x)"),
        ("ArgMax", "k = ArgMax (x) y = Cast <to = 1> (k)"),
        ("Bernoulli", "b = Bernoulli (x) y = Add (b, x)"),
        ("Hardmax", "y = Hardmax (x)"),
        ("Greater", "k = Greater (x, s) y = Cast <to = 1> (k)"),
        ("Cast", "k = Cast <to = 7> (x) y = Cast <to = 1> (k)"),
        ("Resize", 'scales = ReduceMax <keepdims = 0> (x, last) y = Resize (x, "", scales)'),
        ("If", _BRANCHES.format("noise = RandomNormalLike (x) a = Mul (noise, x)")),
        ("If", _BRANCHES.format("a = Dropout (x, s, on)")),
    ],
)
def test_an_operator_without_a_gradient_is_named(operator, nodes):
    with pytest.raises(onnxloom.GradientError, match=operator) as caught:
        onnxloom.gradient(on_x(nodes, s=np.float32(0.1), on=True, last=[1]), ["x"], ["y"])
    assert caught.value.operator == operator


@pytest.mark.parametrize(
    ("wrt", "of", "message"),
    [
        (["z"], ["y"], "no input or initializer 'z'"),
        (["y"], ["y"], "no input or initializer 'y'"),
        (["x"], ["z"], "no value 'z'"),
        (["x", "x"], ["y"], "more than once"),
        ([], ["y"], "one or more names"),
        (["x"], [3], "one or more names"),
        (["count"], ["y"], "'count' holds int64"),
        (["x"], ["label"], "ArgMax"),
        (["x"], ["table"], "holds maps.*ZipMap.*reads 'y'"),
    ],
)
def test_wrong_names_are_refused(wrt, of, message):
    nodes = "y = Softmax (x) label = ArgMax (y) table = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1, 2]> (y)"
    with pytest.raises(onnxloom.GradientError, match=message):
        onnxloom.gradient(on_x(nodes, count=3), wrt, of)


def test_opsets_before_seven_are_refused():
    with pytest.raises(onnxloom.GradientError, match=r"Add.*opset 7 or later"):
        onnxloom.gradient(on_x("y = Add <broadcast = 1> (x, w)", 6, w=X[0]), ["x"], ["y"])


GUARD = "lost = IsNaN (p)  y = Where (lost, zero, p)"


def masked_gradient(nodes, last_row=(-np.inf,) * 3):
    mask = np.array([[0, 0, -np.inf], last_row], np.float32)
    stored = {"mask": mask, "zero": np.float32(0), "padding": np.array([[False], [True]])}
    result = onnxloom.gradient(on_x(f"masked = Add (x, mask)  {nodes}", **stored), ["x"], ["y"])
    return run(result, {"x": X, "y_grad": X})[1]


@pytest.mark.parametrize(
    "nodes",
    [
        f"p = Softmax (masked)  {GUARD}",
        f"wide = Cast <to = 11> (masked)  shares = Softmax (wide)  p = Cast <to = 1> (shares)  {GUARD}",
        f"turned = Transpose (masked)  shares = Softmax <axis = 0> (turned)  p = Transpose (shares)  {GUARD}",
        "p = Softmax (masked)  y = Where (padding, zero, p)",
        "p = Softmax (masked)  is_number = Equal (p, p)  y = Where (is_number, p, zero)",
        "logs = LogSoftmax (masked)  kept = Where (padding, zero, logs)  y = Exp (kept)",
    ],
)
def test_a_guarded_row_that_is_all_masked_has_no_gradient(nodes):
    share = 1 / (1 + np.exp(X[0, 1] - X[0, 0]))
    slope = share * (1 - share) * (X[0, 0] - X[0, 1])
    np.testing.assert_allclose(masked_gradient(nodes), [[slope, -slope, 0], [0, 0, 0]], atol=1e-6)


def test_any_other_nan_of_a_softmax_stays_in_the_gradient():
    assert np.isnan(masked_gradient("y = Softmax (masked)")[1]).all()
    for row in ([0, np.nan, 0], [0, np.inf, 0], [-np.inf, np.nan, -np.inf]):
        assert np.isnan(masked_gradient(f"p = Softmax (masked)  {GUARD}", row)[1]).all()
