"""Operators that move elements, on drawn shapes, types and opsets.

The oracle moves int32 numbers. Each stands for a value of the drawn type, so that every type is judged.
"""

import numpy as np
import pytest

from support.draws import WORDS, Draw, check_drawn_nodes, int64, run_node, run_oracle
from support.models import assert_same, run, single_node

LARGEST = 2**63 - 1


class Marks(np.ndarray):
    """Numbers that stand for values."""


def marks(draw, shape):
    return draw.tensor(shape, np.int32, 0, len(WORDS) - 1).view(Marks)


def reshape(draw):
    x = marks(draw, draw.shape(empty=False))
    shape = [*draw.rng.permutation(x.shape).tolist(), 1]
    shape = [0 if (size,) == x.shape[axis : axis + 1] and draw.flag() else size for axis, size in enumerate(shape)]
    shape[draw.between(0, x.ndim)] = -1
    return draw.node(x, shape=shape)


def flatten(draw):
    x = marks(draw, draw.shape(1, empty=False))
    return draw.node(x, axis=draw.choice([draw.axis(x.ndim), x.ndim]))


def squeeze(draw):
    x = marks(draw, draw.shape())
    return draw.node(x, axes=[axis for axis in draw.axes(x.ndim) if x.shape[axis] == 1] or None)


def unsqueeze(draw):
    rank = draw.between(1, 4)
    axes = draw.axes(rank)
    return draw.node(marks(draw, draw.shape(rank - len(axes), rank - len(axes))), axes=axes)


def transpose(draw):
    x = marks(draw, draw.shape())
    return draw.node(x, perm=draw.choice([None, draw.rng.permutation(x.ndim).tolist() or None]))


def resized(shape, axis, size):
    return [size if index == axis % len(shape) else old for index, old in enumerate(shape)]


def concat(draw):
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    return draw.node(*(marks(draw, resized(shape, axis, size)) for size in draw.shape(1)), axis=axis)


def split(draw):
    shape, sizes = draw.shape(1), draw.shape(1)
    axis, count = draw.axis(len(shape)), len(sizes)
    if draw.flag():
        return draw.node(marks(draw, resized(shape, axis, sum(sizes))), split=sizes, axis=axis, n_outputs=count)
    x = marks(draw, resized(shape, axis, 3 * count - (draw.opset >= 18)))
    return draw.node(x, axis=axis, num_outputs=count, n_outputs=count)


def slice_(draw):
    x = marks(draw, draw.shape(1))
    axes = draw.axes(x.ndim)
    starts, ends = ([draw.choice([*range(-6, 7), -LARGEST, LARGEST - 1]) for _ in axes] for _ in range(2))
    return draw.node(x, starts=starts, ends=ends, axes=axes, steps=[draw.choice([1, 2, -1, -3]) for _ in axes])


def expand(draw):
    shape = draw.shape(empty=False)
    return draw.node(marks(draw, draw.narrowed(shape)), shape=draw.narrowed(shape))


def tile(draw):
    x = marks(draw, draw.shape(1))
    return draw.node(x, repeats=[draw.between(0, 3) for _ in x.shape])


def pad(draw):
    mode = draw.choice(["constant", "constant", "edge", "reflect", "wrap" if draw.opset >= 19 else "edge"])
    x = marks(draw, [size + 3 for size in draw.shape(1, 3)])
    axes = draw.axes(x.ndim) if draw.opset >= 18 and draw.flag() else None
    pads = [draw.between(-1 if draw.opset < 24 else 0, 1) for _ in range(2 * len(axes or x.shape))]
    pads[: len(pads) // 2] = [abs(width) * 2 if mode != "reflect" else abs(width) for width in pads[: len(pads) // 2]]
    return draw.node(x, pads=pads, constant_value=marks(draw, ()) if draw.flag() else None, axes=axes, mode=mode)


def center_crop_pad(draw):
    x = marks(draw, draw.shape(1, empty=False))
    axes = draw.axes(x.ndim)
    return draw.node(x, shape=[draw.between(1, 7) for _ in axes], axes=axes)


def blocks(draw):
    size, (n, c, h, w) = draw.between(1, 3), draw.shape(4, 4, empty=False)
    shape = (n, c * size**2, h, w) if draw.op_type == "DepthToSpace" else (n, c, h * size, w * size)
    return draw.node(marks(draw, shape), blocksize=size, mode=draw.choice(["DCR", "CRD"]))


def indices_into(draw, shape, size):
    return draw.tensor(shape, draw.dtype(1), -size if draw.opset >= 11 else 0, size - 1)


def gather(draw):
    x = marks(draw, draw.shape(1, empty=False))
    axis = draw.axis(x.ndim)
    return draw.node(x, indices_into(draw, draw.shape(0, 2), x.shape[axis]), axis=axis)


def gather_elements(draw):
    x = marks(draw, draw.shape(1, empty=False))
    axis = draw.axis(x.ndim)
    shape = resized([draw.between(1, size) for size in x.shape], axis, draw.between(1, 6))
    return draw.node(x, indices_into(draw, shape, x.shape[axis]), axis=axis)


def gather_nd(draw):
    x = marks(draw, draw.shape(1, empty=False))
    batch = draw.between(0, x.ndim - 1) if 12 <= draw.opset < 29 else 0
    shape = (*x.shape[:batch], *draw.shape(0, 2, empty=False))
    columns = [indices_into(draw, shape, size) for size in x.shape[batch : draw.between(batch + 1, x.ndim)]]
    return draw.node(x, np.stack(columns, -1), batch_dims=batch)


def scatter_elements(draw):
    x = marks(draw, draw.shape(1, empty=False))
    axis = draw.axis(x.ndim)
    shape = resized([draw.between(1, size) for size in x.shape], axis, x.shape[axis])
    indices = draw.rng.random(shape).argsort(axis).astype(draw.dtype(1))
    return draw.node(x, indices, marks(draw, shape), axis=axis)


def scatter_nd(draw):
    x = marks(draw, draw.shape(1, empty=False))
    depth = draw.between(1, x.ndim)
    indices = draw.rng.permutation(list(np.ndindex(x.shape[:depth])))[:4] - int64(x.shape[:depth]) * draw.flag()
    return draw.node(x, indices, marks(draw, (len(indices), *x.shape[depth:])))


def tensor_scatter(draw):
    x, circular = marks(draw, draw.shape(2, empty=False)), draw.flag()
    axis = draw.between(1, x.ndim - 1)
    length = draw.between(1, x.shape[axis])
    starts = draw.tensor(len(x), np.int64, 0, 9 if circular else x.shape[axis] - length)
    update = marks(draw, resized(x.shape, axis, length))
    return draw.node(x, update, starts, axis=axis, mode="circular" if circular else "linear")


def one_hot(draw):
    indices = draw.tensor(draw.shape(1, 3, empty=False), np.int64, -6 if draw.opset >= 11 else 0, 6)
    return draw.node(indices, int64(draw.between(1, 5)), marks(draw, 2), axis=draw.axis(indices.ndim + 1))


def compress(draw):
    x = marks(draw, draw.shape(1))
    axis = draw.choice([None, draw.axis(x.ndim)])
    return draw.node(x, draw.tensor(draw.between(0, x.size if axis is None else x.shape[axis]), bool), axis=axis)


def trilu(draw):
    return draw.node(marks(draw, draw.shape(2)), k=draw.choice([None, draw.between(-6, 6)]), upper=draw.flag())


def reverse_sequence(draw):
    x, time = marks(draw, draw.shape(2, empty=False)), draw.flag()
    lengths = draw.tensor(x.shape[1 - time], np.int64, 1, x.shape[time])
    return draw.node(x, lengths, time_axis=time, batch_axis=1 - time)


MOVERS = {"Reshape": reshape, "Flatten": flatten, "Squeeze": squeeze, "Unsqueeze": unsqueeze, "Transpose": transpose}
MOVERS |= {"Concat": concat, "Split": split, "Slice": slice_, "Expand": expand, "Tile": tile, "Pad": pad}
MOVERS |= {"CenterCropPad": center_crop_pad, "DepthToSpace": blocks, "SpaceToDepth": blocks, "Gather": gather}
MOVERS |= {"GatherElements": gather_elements, "GatherND": gather_nd, "Scatter": scatter_elements, "Trilu": trilu}
MOVERS |= {"ScatterElements": scatter_elements, "ScatterND": scatter_nd, "TensorScatter": tensor_scatter}
MOVERS |= {"OneHot": one_hot, "Compress": compress, "ReverseSequence": reverse_sequence}


@pytest.mark.parametrize("op_type", MOVERS)
def test_elements_of_any_type_move_as_in_the_oracle(op_type):
    for number in range(25):
        draw = Draw(op_type, number)
        inputs, options = MOVERS[op_type](draw)
        dtype = draw.dtype(2 if op_type == "OneHot" else 0)
        values = WORDS if dtype.kind == "O" else np.arange(len(WORDS)).astype(dtype)
        marked = [np.asarray(x, np.float32) if isinstance(x, Marks) else x for x in inputs]
        typed = [np.asarray(values[x], dtype) if isinstance(x, Marks) else x for x in inputs]
        try:
            want = [np.asarray(values[y.astype(int)], dtype) for y in run_oracle(op_type, marked, options)]
            assert_same(run(*single_node(op_type, typed, **options)), want, 0, 0)
        except Exception as error:
            error.add_note(f"draw {number}: {options} on {typed}")
            raise


@pytest.mark.parametrize("op_type", ["ScatterElements", "ScatterND"])
def test_scatter_reductions(op_type):
    def make(draw):
        draw = Draw(op_type, draw.between(100, 999))
        if draw.opset < 18:
            return make(draw)
        dtype = draw.choice([np.float16, np.float32, np.float64, np.int64])
        x, updates = draw.tensor((3, 2), dtype), draw.tensor((5, 2), dtype)
        indices = indices_into(draw, (5, 2 if op_type == "ScatterElements" else 1), 3)
        reduction = draw.choice(["add", "mul", "max", "min"] + ["mean"] * 2 * (draw.opset >= 29))
        return draw.node(x, indices, updates, reduction=reduction)

    check_drawn_nodes(op_type, make)


def test_scatter_mean_survives_a_sum_that_overflows():
    for value in (np.int64(LARGEST), np.float64(1.5e308)):
        mean = run_node("ScatterND", [value], int64([[0], [0]]), [value, value], opset=29, reduction="mean")
        assert_same(mean, np.array([value]))


def test_unique():
    def make(draw):
        x = draw.tensor(draw.shape(1, 3, empty=False), np.int8, 0, 1)
        # onnxruntime has these types at the first version, and onnx.reference misorders slices.
        x = draw.choice([x, x.astype(np.float32), x.astype(np.int64), WORDS[x + 1]])
        return [x], {"opset": 11, "n_outputs": 4, "sorted": draw.flag(), "axis": draw.choice([None, draw.axis(x.ndim)])}

    check_drawn_nodes("Unique", make, 30)


def test_range():
    def make(draw):
        dtype = draw.dtype()
        return draw.node(*draw.tensor((2, 1), dtype, -9, 9).reshape(2), np.array(draw.choice([1, 2, -3]), dtype))

    check_drawn_nodes("Range", make)


def test_range_of_large_integers_is_exact():
    assert run_node("Range", *int64([2**62, 2**62 + 5, 2])).tolist() == [2**62, 2**62 + 2, 2**62 + 4]


def test_empty_tensors_and_scalars():
    assert run_node("NonZero", np.float32(2)).shape == (0, 1)
    assert run_node("NonZero", np.array([["", "a"]], object)).tolist() == [[0], [1]]
    assert run_node("Flatten", np.ones((0, 2, 3))).shape == (0, 6)
    assert run_node("Reshape", np.ones((0, 2)), int64([5, 0]), allowzero=1).shape == (5, 0)
    assert run_node("Expand", np.ones((1, 2)), int64([0, 1])).shape == (0, 2)
    assert run_node("Gather", np.ones((0, 2)), int64([])).shape == (0, 2)
    assert run_node("GatherND", np.ones((0, 2)), np.zeros((0, 3, 1), np.int64), batch_dims=1).shape == (0, 3)
    assert run_node("Pad", np.ones((0, 2)), int64([0, 1, 0, 1]), mode="edge").shape == (0, 4)
    assert [y.shape for y in run_node("Unique", np.ones((0, 2)), axis=0, n_outputs=4)] == [(0, 2), (0,), (0,), (0,)]
    assert_same(run_node("ConstantOfShape", int64([])), np.float32(0))


def test_pad_cuts_before_it_adds():
    x = np.float32([1, 2, 3, 4])
    assert run_node("Pad", x, int64([-1, 2]), mode="wrap").tolist() == [2, 3, 4, 2, 3]
    assert run_node("Pad", x, int64([-5, 3]), np.float32(9)).tolist() == [9, 9]


def test_first_opsets():
    x = np.float32([[1, 2, 3]])
    assert run_node("Reshape", x, opset=1, shape=[3, 1]).shape == (3, 1)
    assert run_node("Concat", x, x, opset=1).shape == (1, 6)
    assert run_node("Tile", x, np.float32(2), np.float32(0), opset=1).shape == (2, 3)
    assert run_node("Pad", x, opset=1, paddings=[0, 1, 0, 0], value=7.0).tolist() == [[7, 1, 2, 3]]
    parts = run_node("Split", x, np.float32([1, 2]), opset=1, axis=1, n_outputs=2)
    assert [part.tolist() for part in parts] == [[[1]], [[2, 3]]]
    assert_same(run_node("Cast", x, opset=1, to="INT32"), x.astype(np.int32))
