"""Formulas, constraints and rules, on small graphs."""

import numpy as np
import pytest
from onnx import helper

from onnxloom import Dim, OnnxKind, OnnxLoomError, ShapeError, ShapeResult, infer_shapes
from onnxloom.graph.builder import make_node
from onnxloom.opset.prepare import prepare_model
from onnxloom.shapes.inference import infer_graph, infer_node
from support.models import parse, run

N, M, K = Dim("N"), Dim("M"), Dim("K")
END = 2**63 - 1


def ones(*shape):
    return np.ones(shape, np.float32)


def model_of(inputs, nodes, opset=21, **constants):
    """Its output `y` has no declared type."""
    model = parse(f"g ({inputs}) => (float[] y) {{ {nodes} }}", opset, **constants)
    model.graph.output[0].ClearField("type")
    return model


def infer(inputs, nodes, opset=21, **constants):
    return infer_shapes(model_of(inputs, nodes, opset, **constants))


def conditions(shapes):
    return [constraint.condition for constraint in shapes.constraints]


def test_broadcasting_two_symbols_picks_neither():
    shapes = infer("float[N] a, float[M] b", "y = Add(a, b)")
    assert str(shapes["y"]) == "float32[broadcast(M, N)]" and conditions(shapes) == ["M broadcasts with N"]
    assert [shapes.resolve({"N": n, "M": m})["y"].shape for n, m in ((1, 4), (4, 1), (0, 1))] == [(4,), (4,), (0,)]
    with pytest.raises(ShapeError, match="Add node"):
        shapes.resolve({"N": 2, "M": 3})


def test_a_value_set_knows_its_node_and_merges_with_others():
    shapes = infer("float[N] x", "[five] y = Add(x, c)", c=ones(5))
    (constraint,) = shapes.constraints
    assert (constraint.node, constraint.operator, constraint.symbols) == ("five", "Add", {"N"})
    assert shapes.allowed("N") == {1, 5} and shapes["y"].shape == (5,)
    with pytest.raises(ShapeError, match=r"'five' needs N in \{1, 5\}, but N = 3"):
        shapes.resolve({"N": 3})
    assert shapes.resolve({"N": 5}).allowed("N") == {5} and shapes.allowed("N") == {1, 5}
    both = infer("float[N] x", "y = Add(x, c) z = Add(x, d)", c=ones(5), d=ones(3))
    assert both["x"].shape == (1,)


def test_an_equality_flows_back_to_the_inputs():
    shapes = infer("float[N, K] x, float[K, M] z", "r = Relu(x) p = MatMul(r, z) y = MatMul(r, w)", w=ones(7, 2))
    assert (shapes["x"].shape, shapes["r"].shape, shapes["z"].shape) == ((N, 7), (N, 7), (7, M))
    assert shapes.allowed("K") == {7} and shapes.allowed("N") is None


def test_constraints_propagate_to_a_fixed_point():
    nodes = "ab = Concat<axis=0>(a, b) p = MatMul(ab, c) q = MatMul(c, ten) y = MatMul(a, four)"
    shapes = infer("float[N] a, float[M] b, float[K] c", nodes, ten=ones(10), four=ones(4))
    assert [shapes[name].shape for name in "abc"] == [(4,), (6,), (10,)]


def test_what_a_constraint_settles_is_used_by_earlier_nodes():
    shapes = infer("float[N, 3] x", "s = Squeeze(x) y = MatMul(w, x)", w=ones(2, 1))
    assert shapes["s"].shape == (3,)
    open_rank = infer("float[N, 3] x", "y = Squeeze(x)")
    assert open_rank["y"].shape is None and open_rank.resolve({"N": 4})["y"].shape == (4, 3)


def test_divisibility_and_bounds():
    shapes = infer(
        "float[N] x",
        "r = Reshape(x, s) v, i = TopK(x, k) y = Slice(t, zero, n) n = Shape(x) z = Add(x, y)",
        s=[-1, 4],
        k=[5],
        t=ones(14),
        zero=[0],
    )
    assert conditions(shapes) == ["N is a multiple of 4", "N >= 5", "N <= 14"]
    assert shapes.allowed("N") == {8, 12} and shapes["r"].shape == (N // 4, 4) and shapes["y"].shape == (N,)


@pytest.mark.parametrize(
    "nodes",
    [
        "[first] a = MatMul(x, five) [second] y = MatMul(x, three)",
        "[first] a = Add(x, five) [second] y = MatMul(x, three)",
        "[first] a = Add(x, five) [second] y = Add(a, three)",
        "[first] a = MatMul(x, five) b = MatMul(x, z) [second] y = MatMul(z, three)",
    ],
)
def test_a_contradiction_names_both_sides(nodes):
    model = model_of("float[N] x, float[M] z", nodes, five=ones(5), three=ones(3))
    with pytest.raises(ShapeError, match=r"'second'.*'first'") as caught:
        infer_shapes(model)
    assert caught.value.node == "second"
    assert [note.kind for note in infer_shapes(model, strict=False).notes] == ["failure"]


def test_sizes_in_the_inputs_declarations():
    shapes = infer(
        'float[?, ?] x, float[N, "2*N + 1"] z, float["batch size", "seq-len", "?", "?", -1] w', "y = Flatten(x)"
    )
    assert shapes["x"].shape == (Dim("x_0"), Dim("x_1")) and shapes["z"].shape == (N, 2 * N + 1)
    assert [*map(str, shapes["w"].shape)] == ["batch size", "seq-len", "w_2", "w_3", "w_4"]
    assert shapes.resolve({"2*N + 1": 7, "seq-len": 2})["z"].shape == (3, 7)
    for wrong in ({"2*N + 1": 6}, {"N": -1}, {"N": 1.5}, {"Q": 1}):
        with pytest.raises(ShapeError):
            shapes.resolve(wrong)


def test_sizes_that_depend_on_data_get_symbols_with_bounds():
    shapes = infer("float[2, 3] x, bool[N] keep", "y = NonZero(x) u = Unique(x) c = Compress<axis=1>(x, keep)")
    assert [str(shapes[name]) for name in "yuc"] == [
        "int64[2, nonzero_0]",
        "float32[unique_0]",
        "float32[2, compress_0]",
    ]
    assert [sorted(shapes.allowed(name)) for name in ("nonzero_0", "unique_0")] == [[*range(7)], [*range(1, 7)]]
    assert "compress_0 <= min(N, 3)" in conditions(shapes)
    assert shapes.resolve({"nonzero_0": 4})["y"].shape == (2, 4)


SIZES = "s = Shape(x) n = Gather(s, zero) m = Gather(s, one) "


@pytest.mark.parametrize(
    ("nodes", "text"),
    [
        ("t = Concat<axis=0>(n, rest) y = Reshape(x, t)", "[N, 4*M]"),
        ("t = Concat<axis=0>(m, n, two, two) y = Reshape(x, t)", "[M, N, 2, 2]"),
        ("p = Mul(n, m) t = Concat<axis=0>(p, two, two) y = Reshape(x, t)", "[M*N, 2, 2]"),
        ("h = Div(m, two) y = Slice(x, zero, h, one)", "[N, M//2, 4]"),
        ("y = Slice(x, one, end, one)", "[N, max(M - 1, 0), 4]"),
        ("y = Slice(x, zero, end, one, two)", "[N, (M + 1)//2, 4]"),
        ("y = Slice(x, rest, end, one)", "[N, min(M, 1), 4]"),
        ("a = Squeeze(n) b = Squeeze(zero) c = Squeeze(one) y = Range(b, a, c)", "[N]"),
        ("t = Add(s, one) y = ConstantOfShape(t)", "[N + 1, M + 1, 5]"),
        ("t = Concat<axis=0>(m, rest) e = Equal(t, rest) w = Where(e, one, t) y = Expand(two, w)", "[M, 1]"),
        ("p = ReduceProd(s) c = Cast<to=6>(p) t = Cast<to=7>(c) y = Tile(two, t)", "[4*M*N]"),
        ("t = Concat<axis=0>(n, two) y = Pad(x, t, , one)", "[N, M + N + 2, 4]"),
    ],
)
def test_chains_of_shape_arithmetic(nodes, text):
    shapes = infer("float[N, M, 4] x", SIZES + nodes, zero=[0], one=[1], two=[2], rest=[-1], end=[END])
    assert str(shapes["y"]).endswith(text)


def test_a_size_of_zero_in_reshape_copies_the_old_size():
    nodes = SIZES + "p = Mul(n, m) t = Concat<axis=0>(p, rest) y = Reshape(x, t)"
    model = model_of("float[N, M, 4] x", nodes, zero=[0], one=[1], rest=[-1])
    result = infer_shapes(model)["y"]
    for n, m in ((3, 2), (3, 0)):
        assert result.resolve({"N": n, "M": m}).shape == run(model, {"x": ones(n, m, 4)})[0].shape


def test_an_input_with_a_default_is_no_constant():
    model = model_of("float[6] x, int64[2] s", "y = Reshape(x, s)", s=[2, 3])
    assert infer_shapes(model)["y"].is_compatible((3, 2))
    model.ir_version = 3
    assert infer_shapes(model)["y"].shape == (2, 3)


def test_declared_shapes_are_hints():
    shapes = infer_shapes(
        parse(
            "g (float[N, 3] x) => (int64[1] label, float[batch, 3] p) "
            "{ label = ArgMax<axis=1, keepdims=0>(x) p = Relu(x) }"
        )
    )
    assert shapes["label"].shape == (N,) and not shapes.constraints
    assert [tuple(note) for note in shapes.notes] == [
        ("conflict", "The file declares 'label' as int64[1], but it is int64[N].")
    ]


@pytest.mark.parametrize(("heads", "n_conflicts"), [("2", 0), ("3", 1)])
def test_a_formula_conflicts_with_a_number_only_if_it_can_differ(heads, n_conflicts):
    # As wav2vec2 is exported: the length of a convolution's result is computed again, with divisions that truncate.
    text = f"""g (float[1, 1, N] x) => (float[?, {heads}, 4] y) {{
        c = Conv<strides=[2]>(x, w)  t = Transpose<perm=[0, 2, 1]>(c)
        n = Shape<start=2>(x)  rest = Sub(n, ten)  steps = Div(rest, two)  length = Add(steps, one)
        shape = Concat<axis=0>(length, tail)  y = Reshape(t, shape) }}"""
    integers = {"ten": [10], "two": [2], "one": [1], "tail": [-1, 4]}
    model = parse(text, w=ones(8, 1, 10), **{name: np.array(value) for name, value in integers.items()})
    shapes = infer_shapes(model)
    assert run(model, {"x": ones(1, 1, 41)})[0].shape == (16, 2, 4) and isinstance(shapes["y"].shape[1], Dim)
    assert [note.kind for note in shapes.notes] == ["conflict"] * n_conflicts


def test_a_size_that_overflows_its_formula_leaves_the_rank():
    nodes = "a = Tile(x, often) b = Tile(a, often) c = Tile(b, often) y = Concat<axis=0>(c, c)"
    shapes = infer("float[N, 3] x", nodes, often=np.array([2**50, 1]))
    assert [shapes[name].shape[1:] for name in "abcy"] == [(3,)] * 4


def test_an_unknown_operator_is_reported_and_may_be_given_a_rule():
    model = model_of("float[N, 3] x", "u = local.Twice<axis=0>(x) y = Relu(u) z = Relu(x) s = Shape(u)")
    shapes = infer_shapes(model)
    assert (shapes["u"].kind, shapes["y"].shape, shapes["z"].shape) == (OnnxKind.UNKNOWN, None, (N, 3))
    assert shapes["s"].dtype == np.int64 and len(shapes["s"].shape) == 1
    assert [note.kind for note in shapes.notes] == ["unknown operator"] and "Twice" in shapes.notes[0].message

    def twice(x, *, axis, context):
        context.at_most(x.shape[axis], 8)
        return ShapeResult.tensor(x.dtype, [2 * size if index == axis else size for index, size in enumerate(x.shape)])

    shapes = infer_shapes(model, rules={("local", "Twice"): twice})
    assert shapes["y"].shape == (2 * N, 3) and conditions(shapes) == ["N <= 8"] and not shapes.notes
    with pytest.raises(ShapeError, match="must return ShapeResult"):
        infer_shapes(model, rules={("local", "Twice"): lambda x: 3})
    with pytest.raises(OnnxLoomError, match="rules maps"):
        infer_shapes(model, rules={"Twice": twice})


def test_local_functions_with_attributes():
    function = (
        '<domain: "local", opset_import: ["": 21]> Join <axis> (a) => (b) { b = Concat<axis: int = @axis>(a, a) }'
    )
    model = parse("g (float[N, M] x) => (float[] y) { h = local.Join<axis=0>(x) y = local.Join<axis=1>(h) }" + function)
    assert infer_shapes(model)["y"].shape == (2 * N, 2 * M)


def test_an_operator_with_no_rule_goes_through_its_function_body(monkeypatch):
    from onnxloom.shapes.registry import rule

    find = rule.find
    monkeypatch.setattr(rule, "find", lambda node: None if node.op_type == "LessOrEqual" else find(node))
    shapes = infer("float[N] x", "[compare] y = LessOrEqual(x, c)", c=ones(5))
    assert str(shapes["y"]) == "bool[5]" and [c.node for c in shapes.constraints] == ["compare"]


@pytest.mark.parametrize(
    ("equation", "shape"), [("...ij,jk->...ik", (N, M, K)), ("bij,jk", (N, M, K)), ("...j,jk->k", (K,))]
)
def test_einsum(equation, shape):
    assert infer("float[N, M, 4] a, float[4, K] b", f'y = Einsum<equation="{equation}">(a, b)')["y"].shape == shape


def test_formulas_and_graphs_of_any_length_are_survived():
    model = model_of("float[N] v0, float[M] z", "y = Relu(v0)", one=[1], end=[END], axis=[0], three=[3])
    for index in range(0, 1500, 3):
        model.graph.node.extend(
            [
                helper.make_node("Concat", [f"v{index}", "z", f"v{index}"], [f"v{index + 1}"], axis=0),
                helper.make_node("Slice", [f"v{index + 1}", "one", "end", "axis", "three"], [f"v{index + 2}"]),
                helper.make_node("Relu", [f"v{index + 2}"], [f"v{index + 3}"]),
            ]
        )
    assert len(infer_shapes(model)["v1500"].shape) == 1


@pytest.mark.parametrize("node", ["Gather({0}, {0})", "SequenceConstruct({0}, {0})", "Concat<axis=0>({0}, {0})"])
def test_growth_that_doubles_with_each_node_is_cut_off(node):
    nodes = " ".join(f"v{index + 1} = {node.format(f'v{index}')}" for index in range(1200))
    shapes = infer_shapes(model_of("int64[2, N] v0", nodes + " y = Identity(v1200)"), strict=False)
    assert len(repr(shapes["y"])) < 200


def test_one_node_alone():
    inputs = [ShapeResult.tensor(np.float32, [N, K]), ShapeResult.constant(ones(7, 2))]
    outputs, constraints = infer_node(make_node("MatMul", "ab", "y", 21), inputs)
    assert outputs[0].shape == (N, 2) and [c.condition for c in constraints] == ["K = 7"]
    assert str(infer_node(make_node("NonZero", "a", "y", 21), inputs[:1])[0][0]) == "int64[2, y#0]"


def test_feeds_that_break_a_constraint_are_explained():
    model = model_of("float[N] x, float[N] z", "[add] y = Add(x, c) w = Relu(z)", c=ones(5))
    shapes = infer_graph(prepare_model(model).graph)
    assert shapes.violation({"x": (3,), "z": (3,)}) == (
        "The Add node 'add' needs N in {1, 5}, but the feeds have N = 3 (axis 0 of 'x')."
    )
    # The two inputs share a name and nothing else, so the model runs.
    assert shapes.violation({"x": (5,), "z": (3,)}) is None
    assert "'add'" in shapes.violation({"x": (3,), "z": (5,)})
    with pytest.raises(OnnxLoomError):
        run(model, {"x": ones(3), "z": ones(3)})
