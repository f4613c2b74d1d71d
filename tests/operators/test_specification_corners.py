"""Corners that runtimes get wrong. Each answer is worked out from the specification."""

import math

import numpy as np
import pytest

import onnxloom
from support.models import assert_same, parse, run, single_node

f, d, i = np.float32, np.float64, np.int64
NAN, INF, BIG = math.nan, math.inf, 2**53 + 1
ML = {"domain": "ai.onnx.ml", "opset": 3}
ROW = f([[[[1, 2, 3, 4]]]])


def text(values):
    return np.array(values, object)


def stumps(mode, weights=(1.0, 2.0, 4.0, 8.0), **rest):
    """Two trees that test feature 0, against 1 and against 2."""
    return ML | rest | {
        "n_targets": 1,
        "nodes_treeids": [0, 0, 0, 1, 1, 1],
        "nodes_nodeids": [0, 1, 2] * 2,
        "nodes_featureids": [0] * 6,
        "nodes_modes": [mode, "LEAF", "LEAF"] * 2,
        "nodes_values": [1.0, 0, 0, 2, 0, 0],
        "nodes_truenodeids": [1, 0, 0] * 2,
        "nodes_falsenodeids": [2, 0, 0] * 2,
        "target_treeids": [0, 0, 1, 1],
        "target_nodeids": [1, 2] * 2,
        "target_ids": [0] * 4,
        "target_weights": weights,
    }  # fmt: skip


# name: (operator, inputs, options, outputs)
NODES = {
    "hardmax 11 flattens": ("Hardmax", [f([[[1, 2], [4, 3]]])], {"opset": 11}, [f([[[0, 0], [1, 0]]])]),
    "softmax of far values": ("Softmax", [f([[1e4, -INF, 1e4]])], {}, [f([[0.5, 0, 0.5]])]),
    "softplus of far values": ("Softplus", [f([1e3, -1e3])], {}, [f([1e3, 0])]),
    "sigmoid keeps its tail": ("Sigmoid", [d([-100, 1e3])], {}, [d([math.exp(-100), 1])]),
    "erf in float64": ("Erf", [d([0.3, -2])], {}, [d([math.erf(0.3), math.erf(-2)])]),
    "relu keeps NaN": ("Relu", [f([NAN, -1])], {}, [f([NAN, 0])]),
    "max keeps NaN": ("Max", [f([NAN, 1]), f([1, NAN])], {}, [f([NAN, NAN])]),
    "round ties to even": ("Round", [f([0.5, 1.5, -2.5])], {}, [f([0, 2, -2])]),
    "clip with min over max": ("Clip", [f([0, 5]), f(3), f(1)], {}, [f([1, 1])]),
    "clip with max alone": ("Clip", [i([BIG + 1, 0]), None, i(BIG)], {}, [i([BIG, 0])]),
    "pow of large integers": ("Pow", [i([3, -3]), i([39, 39])], {}, [i([3**39, -(3**39)])]),
    "pow of a negative base": ("Pow", [f([-2, 0]), i([3, 0])], {}, [f([-8, 1])]),
    "fmod of large integers": ("Mod", [i([-BIG]), i([2])], {"fmod": 1}, [i([-1])]),
    "sum of large integers": ("ReduceSum", [i([BIG, 2])], {"keepdims": 0}, [i(BIG + 2)]),
    "mean of integers": ("ReduceMean", [i([-BIG, -BIG])], {"keepdims": 0}, [i(-BIG)]),
    "matmul of large integers": ("MatMul", [i([BIG, 1]), i([1, 2])], {}, [i(BIG + 2)]),
    "gemm of large integers": ("Gemm", [i([[BIG]]), i([[1]]), i([2])], {}, [i([[BIG + 2]])]),
    "matmul over nothing": ("MatMul", [np.ones((2, 0), f), np.ones((0, 1), f)], {}, [f([[0], [0]])]),
    "l1 with no reduction": ("ReduceL1", [f([-1, 2])], {"noop_with_empty_axes": 1}, [f([1, 2])]),
    "log-sum-exp of -inf": ("ReduceLogSumExp", [f([[-INF, -INF]]), i([1])], {}, [f([[-INF]])]),
    "max of negatives": ("ReduceMax", [f([[-3, -2]])], {"opset": 11, "axes": [-1]}, [f([[-2]])]),
    "last of tied maxima": ("ArgMax", [f([2, 1, 2])], {"select_last_index": 1, "keepdims": 0}, [i(2)]),
    "top-k ties and NaN": ("TopK", [f([1, 3, NAN, 3]), i([3])], {"n_outputs": 2}, [f([NAN, 3, 3]), i([2, 1, 3])]),
    "top-k of unsigned": ("TopK", [np.uint8([0, 255]), i([1])], {"n_outputs": 2}, [np.uint8([255]), i([1])]),
    "slice back to the start": ("Slice", [f([1, 2]), i([9]), i([-(2**63)]), i([0]), i([-1])], {}, [f([2, 1])]),
    "slice 1": ("Slice", [f([1, 2, 3])], {"opset": 9, "starts": [-2], "ends": [2**63 - 1]}, [f([2, 3])]),
    "split with a short end": ("Split", [f([1, 2, 3])], {"num_outputs": 2, "n_outputs": 2}, [f([1, 2]), f([3])]),
    "expand to a lower rank": ("Expand", [f([[1], [2]]), i([1])], {}, [f([[1], [2]])]),
    "flatten at the end": ("Flatten", [f([[1, 2]])], {"axis": 2}, [f([[1], [2]])]),
    "reflect past the edge": ("Pad", [f([1, 2]), i([3, 0])], {"mode": "reflect"}, [f([2, 1, 2, 1, 2])]),
    "scatter 9": ("Scatter", [f([[0, 0]]), i([[-1]]), f([[7]])], {"opset": 9, "axis": 1}, [f([[0, 7]])]),
    "scatter adds repeats": ("ScatterND", [f([1]), i([[0], [0]]), f([2, 3])], {"reduction": "add"}, [f([6])]),
    "one-hot out of range": ("OneHot", [i([2, -3, -1]), i(2), f([0, 1])], {}, [f([[0, 0], [0, 0], [0, 1]])]),
    "nonzero of a scalar": ("NonZero", [f(1)], {}, [np.empty((0, 1), i)]),
    "range downwards": ("Range", [i(BIG + 2), i(BIG - 1), i(-2)], {}, [i([BIG + 2, BIG])]),
    "text to a large integer": ("Cast", [text([str(BIG)])], {"to": 7}, [i([BIG])]),
    "floats to text": ("Cast", [f([0.1, 1, 1e10, -INF])], {"to": 8}, [text(["0.1", "1", "10000000000", "-INF"])]),
    "NaN is true": ("Cast", [f([NAN, -0.0])], {"to": 9}, [np.array([True, False])]),
    "quantize ties to even": ("QuantizeLinear", [f([0.5, 1.5, 1e9]), f(1)], {}, [np.uint8([0, 2, 255])]),
    "upsample 7": ("Upsample", [ROW[..., :2]], {"opset": 7, "scales": [1.0, 1, 1, 2]}, [f([[[[1, 1, 2, 2]]]])]),
    "resize 10 is asymmetric": (
        "Resize", [ROW[..., :2], f([1, 1, 1, 2])], {"opset": 10, "mode": "linear"}, [f([[[[1, 1.5, 2, 2]]]])]
    ),
    "resize to one corner": (
        "Resize",
        [ROW, None, None, i([1, 1, 1, 1])],
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        [ROW[..., :1]],
    ),
    "batch norm 9 ignores momentum": (
        "BatchNormalization",
        [f([[3], [5]]), f([2]), f([1]), f([1]), f([4])],
        {"opset": 9, "momentum": 0.5, "epsilon": 0.0},
        [f([[3], [5]])],
    ),
    "layer norm far from zero": (
        "LayerNormalization", [f([[1e4 - 1, 1e4 + 1]]), f([1, 1])], {"epsilon": 0.0}, [f([[-1, 1]])]
    ),
    "norm of a zero row": ("LpNormalization", [f([[0, 0]])], {}, [f([[0, 0]])]),
    "padding is no maximum": ("MaxPool", [-ROW[0]], {"kernel_shape": [3], "pads": [1, 1]}, [-f([[[1, 1, 2, 3]]])]),
    "overhang is not averaged": (
        "AveragePool",
        [ROW[0]],
        {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1},
        [f([[[2, 3.5]]])],
    ),
    "same_lower pads in front": ("Conv", [ROW[0], f([[[1, 1]]])], {"auto_pad": "SAME_LOWER"}, [f([[[1, 3, 5, 7]]])]),
    "transposed groups and bias": (
        "ConvTranspose", [f([[[1], [2]]]), f([[[3]], [[4]]]), f([10, 20])], {"group": 2}, [f([[[13], [28]]])]
    ),
    "einsum sorts its output": ("Einsum", [f([[1, 2]])], {"equation": "ba"}, [f([[1], [2]])]),
    "all words are stop words": ("StringNormalizer", [text([["The"]])], {"stopwords": ["the"]}, [text([[""]])]),
    "normalizer max is signed": ("Normalizer", [f([[-4, 2]])], ML | {"norm": "MAX"}, [f([[-2, 1]])]),
    "scaler of integers": ("Scaler", [i([[3]])], ML | {"offset": [1.0], "scale": [0.25]}, [f([[0.5]])]),
    "large integer keys": (
        "LabelEncoder", [i([BIG, BIG - 1])], ML | {"keys_int64s": [BIG], "values_int64s": [1]}, [i([1, -1])]
    ),
    "NaN at a NEQ branch": ("TreeEnsembleRegressor", [f([[NAN], [1]])], stumps("BRANCH_NEQ"), [f([[10], [6]])]),
    "base after the average": (
        "TreeEnsembleRegressor",
        [f([[1]])],
        stumps("BRANCH_LT", aggregate_function="AVERAGE", base_values=[10.0]),
        [f([[13]])],
    ),
    "max of negative leaves": (
        "TreeEnsembleRegressor",
        [f([[1]])],
        stumps("BRANCH_GTE", (-1.0, -2.0, -4.0, -8.0), aggregate_function="MAX"),
        [f([[-1]])],
    ),
}  # fmt: skip

X = f([1, 2])
# name: (graph, opset, outputs for the input X)
GRAPHS = {
    "outputs that no node writes": ("g (float[2] x) => (x, c, x) <float c = {3}> { }", 21, [X, f(3), X]),
    "a branch gives an outer value or its own constant": (
        """g (float[2] x) => (y, z) <bool t = {1}> {
            y, z = If (t) <then_branch = a () => (x, k) <float k = {5}> { },
                           else_branch = b () => (u, v) { u = Neg(x) v = ReduceSum <keepdims = 0> (x) }> }""",
        21,
        [X, f(5)],
    ),
    "a body's input hides an outer name": (
        """g (float[2] x) => (y) <int64 n = {2}> { s = Neg(x)
            y = Loop (n, "", s) <body = b (i, c, x) => (c, z) { z = Add(x, x) }> }""",
        21,
        [-4 * X],
    ),
    "states swap places": (
        """g (float[2] x) => (p, q) <int64 n = {3}> { m = Neg(x)
            p, q = Loop (n, "", x, m) <body = b (i, c, u, v) => (c, v, u) { }> }""",
        21,
        [-X, X],
    ),
    "a loop collects its counter": (
        'g (float[2] x) => (y) <int64 n = {3}> { y = Loop (n, "") <body = b (i, c) => (c, i) { }> }',
        21,
        [i([0, 1, 2])],
    ),
    "a negative trip count": (
        """g (float[2] x) => (y) <int64 n = {-1}> {
            y = Loop (n, "") <body = b (i, c) => (c, z) { z = Neg(x) }> }""",
        21,
        [np.empty((0, 2), f)],
    ),
    "a function gives back its input": (
        """g (float[2] x) => (y, z) { y, z = local.Both(x) }
        <domain: "local", opset_import: ["": 21]> Both (a) => (a, b) { b = Neg(a) }""",
        21,
        [X, -X],
    ),
    "an attribute that the call omits takes the operator's default": (
        """g (float[2] x) => (y) { m = Neg(x) y = local.Leak(m) }
        <domain: "local", opset_import: ["": 21]> Leak <a> (v) => (w) { w = LeakyRelu <alpha: float = @a> (v) }""",
        21,
        [f(-0.01) * X],
    ),
    "a tool's own note on a node": (
        """g (float[2] x) => (y) <int64[3] s = {1, 1, 2}> {
            r = Reshape(x, s) y = MaxPool <kernel_shape = [2], __note = 1> (r) }""",
        21,
        [f([[[2]]])],
    ),
}


def check(model, feeds, want, engine):
    got = run(model, feeds, engine)
    assert_same(got, want, rtol=1e-14 if want[0].dtype == d else 1e-6, atol=0)
    shapes = onnxloom.infer_shapes(model)
    assert all(shapes[info.name].is_compatible(value) for info, value in zip(model.graph.output, got, strict=True))


@pytest.mark.parametrize("name", NODES)
def test_node(name, engine):
    op_type, inputs, options, want = NODES[name]
    check(*single_node(op_type, inputs, **options), want, engine)


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(name, engine):
    graph, opset, want = GRAPHS[name]
    check(parse(graph, opset), {"x": X}, want, engine)


def test_a_body_of_ir_version_3_lists_its_constants_as_inputs(engine):
    body = "b (float v, float k = {3}) => (z) { z = Mul(v, k) }"
    model = parse(f"g (float[2] x) => (y) {{ y = Scan (x) <num_scan_inputs = 1, body = {body}> }}", 9)
    model.ir_version = 3
    check(model, {"x": X}, [3 * X], engine)
