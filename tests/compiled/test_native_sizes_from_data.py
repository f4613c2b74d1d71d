"""Operators whose results have sizes that only the data tells."""

import numpy as np
import pytest
from onnx import helper

import onnxloom
from support.models import parse, single_node
from support.native import check_native, normal

END = np.iinfo(np.int64).max


def check(op_type, x, good, bad=(), constants=(), **options):
    """`good` and `bad` are lists of the further inputs. Those of `bad` must be refused."""
    model, _ = single_node(op_type, [x, *good[0]], constants=constants, **options)
    # A result that is only a view of an input would be given out as one.
    model.graph.node[0].output[0] = "inner"
    model.graph.node.append(helper.make_node("Neg", ["inner"], ["y0"]))

    def feeds(others):
        return single_node(op_type, [x, *others], constants=constants)[1]

    session = check_native(model, *map(feeds, good))
    for others in bad:
        with pytest.raises(onnxloom.RunError, match=op_type):
            session.run(None, feeds(others))


@pytest.mark.parametrize("steps", [[1, 2], [-1, -3]])
def test_slice(steps):
    bounds = [([0, 1], [END, -1]), ([-3, -END], [9, 20]), ([2, 4], [3, 17])]
    if steps[0] < 0:
        bounds = [([-1, END], [-END, 2]), ([3, -2], [0, -END - 1]), ([-END, 5], [-END, 4])]
    check("Slice", normal(5, 3, 21), [[*pair, [0, -1], steps] for pair in bounds], constants=[3, 4])


def test_reshape():
    good, bad = [[4, 3, 2], [0, -1, 3], [-1, 0, 0], [24, 1, 1]], [[-1, -1, 2], [5, 5, 1], [-1, 5, 1], [-2, -3, 4]]
    check("Reshape", normal(2, 3, 4), [[shape] for shape in good], [[shape] for shape in bad])


def test_reshape_to_a_shape_that_is_partly_constant():
    nodes = "shape = Concat<axis = 0>(rest, width)\n Z = Reshape(X, shape)\n Y = Relu(Z)"
    model = parse(f"g (float[N, 6] X, int64[1] width) => (float[?, ?] Y) {{ {nodes} }}", rest=[-1])
    check_native(model, *({"X": normal(4, 6), "width": np.array([width])} for width in (8, 3, 0)))


def test_expand_tile_and_constant():
    check("Expand", normal(3, 1), [[[2, 1, 5]], [[1, 3, 1]]], [[[2, 2, 5]], [[-1, 3, 1]], [[2**40, 3, 1]]])
    check("Tile", normal(3, 2), [[[2, 5]], [[1, 1]]], [[[-1, 2]]])
    check_native(*single_node("ConstantOfShape", [[3, 17]]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("constants", [[], [1]])
def test_pad(mode, constants):
    pads = [[1, 2, 0, 9], [-1, 7, 3, -2], [0, 0, 0, 0]][: 2 if constants else 3]
    for listed in [[one] for one in pads] if constants else [pads]:
        bad = [] if constants else [[[0, -3, 0, -3], np.float32(7)]]
        check("Pad", normal(3, 5), [[one, np.float32(7)] for one in listed], bad, constants, mode=mode)


def test_pads_that_are_formulas_of_either_sign():
    nodes = "n = Shape(X)\n p = Sub(n, five)\n pads = Concat<axis = 0>(p, p)\n Y = Pad(W, pads)"
    model = parse(f"g (float[N] X) => (float[?] Y) {{ {nodes} }}", five=[5], W=normal(9))
    check_native(model, *({"X": normal(size)} for size in (8, 5, 2)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
def test_range(dtype):
    good = [(30, 1), (-7, -2), (4, 9), *([(4.2, 0.3)] if np.dtype(dtype).kind == "f" else [])]
    check("Range", dtype(3), [list(map(dtype, pair)) for pair in good], [[dtype(9), dtype(0)]])


def test_one_hot():
    values = np.array([2, 5], np.float32)
    check("OneHot", np.array([[0, -1, 9], [3, -20, 2]]), [[4, values], [19, values]], [[-1, values]], axis=1)
    check("OneHot", np.array([1.5, 0, 7], np.float32), [[np.float32(3), values]], constants=[1])


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool])
def test_non_zero(dtype):
    check_native(*single_node("NonZero", [normal(3, 1, 40).round().astype(dtype)]))


@pytest.mark.parametrize("axis", [None, -1])
def test_compress(axis):
    good = [[np.arange(9) % 2 == 1], [np.arange(9) == 7]]
    check("Compress", normal(1, 8), good, [[np.ones(9, bool)]], **({} if axis is None else {"axis": axis}))


@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 0), (-1, 0, 1), (0, 1, 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_running_sums(dtype, axis, exclusive, reverse):
    nodes = f"Y = CumSum<exclusive = {exclusive}, reverse = {reverse}>(X, axis)"
    kind = "float" if dtype == np.float32 else "int32"
    model = parse(f"g ({kind}[N, 3, L] X) => ({kind}[N, 3, L] Y) {{ {nodes} }}", axis=axis)
    check_native(model, {"X": (9 * normal(5000, 3, 7)).astype(dtype)}, rtol=0, atol=0, threads=2)


@pytest.mark.parametrize(
    ("declared", "shapes"),
    [
        ("N, 1", [(3, 1), (1, 1), (0, 1), (300_000, 1)]),
        ("N, 3, M", [(2, 3, 4), (1, 3, 4), (2, 3, 1), (1, 3, 1), (0, 3, 1)]),
    ],
)
def test_squeeze_without_axes_drops_the_sizes_that_are_one_in_each_run(declared, shapes):
    model = parse(f"g (float[{declared}] x) => (y) {{ r = Neg(x) y = Squeeze(r) }}")
    session = check_native(model, *({"x": normal(*shape)} for shape in shapes), threads=2)
    for shape in shapes:
        np.testing.assert_array_equal(
            session.run(None, {"x": normal(*shape)})[0], -normal(*shape).squeeze(), strict=True
        )


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Sigmoid(s)",
        "p = Mul(s, two) q = Greater(p, s) y = Where(q, s, p)",
        "y = Add(s, row)",
        "y = CastLike(two, s)",
        "y = Clip(s, , two)",
    ],
)
def test_element_wise_work_on_a_value_whose_rank_only_a_run_shows(nodes):
    model = parse(f"g (float[N, M] x) => (y) {{ s = Squeeze(x) {nodes} }}", two=np.float32(2), row=np.float32([3]))
    check_native(model, *({"x": normal(*shape)} for shape in [(3, 2), (1, 4), (4, 1), (1, 1), (0, 1)]))
