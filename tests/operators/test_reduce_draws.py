"""Reductions, running totals, rankings and matrix products, on drawn shapes, types and opsets."""

import numpy as np
import pytest

from support.draws import Draw, check_drawn_nodes, int64, run_node
from support.models import assert_same

EMPTY_RESULTS = {"L1": 0, "L2": 0, "LogSum": -np.inf, "LogSumExp": -np.inf, "Max": -np.inf, "Mean": np.nan}
EMPTY_RESULTS |= {"Min": np.inf, "Prod": 1, "Sum": 0, "SumSquare": 0}


@pytest.mark.parametrize("name", EMPTY_RESULTS)
def test_reduction(name):
    def make(draw):
        dtype = draw.dtype()
        # Logarithms of integers are undefined, and onnx.reference widens this sum to uint64.
        if ("Log" in name and dtype.kind in "iu") or (name, dtype) == ("SumSquare", np.uint32):
            dtype = np.float32
        x = draw.tensor(draw.shape(0, 3, empty=False), dtype, 0.5 if "Log" in name else -1.5, 1.5)
        return draw.node(x, axes=draw.axes(x.ndim, 0) or None, keepdims=draw.flag(), noop_with_empty_axes=draw.flag())

    check_drawn_nodes(f"Reduce{name}", make)


@pytest.mark.parametrize("name", EMPTY_RESULTS)
def test_reduction_of_nothing(name):
    x = np.zeros((2, 0), np.float16)
    assert_same(run_node(f"Reduce{name}", x, int64([1])), np.full((2, 1), EMPTY_RESULTS[name], np.float16))
    assert run_node(f"Reduce{name}", x, int64([0]), keepdims=0).shape == (0,)


def test_reductions_neither_overflow_nor_lose_bits():
    assert run_node("ReduceMean", np.full(3, 60000, np.float16)).tolist() == [60000]
    assert run_node("ReduceMean", np.full(3, -(2**31) + 1, np.int32)).tolist() == [-(2**31) + 1]
    assert run_node("ReduceMean", int64([2**60 + 1, 2**60 + 4])).tolist() == [2**60 + 2]
    assert_same(run_node("ReduceLogSumExp", np.float32([1000, 1000, -np.inf])), np.float32([1000 + np.log(2)]))


def position(draw):
    x = draw.tensor(draw.shape(1, empty=False), np.int8, 0, 2).astype(draw.dtype())
    return draw.node(x, axis=draw.axis(x.ndim), keepdims=draw.flag(), select_last_index=draw.flag())


def running(draw):
    x = draw.tensor(draw.shape(1, empty=False), draw.dtype())
    axis = draw.axis(x.ndim)
    if draw.op_type == "LogCumSumExp":
        return draw.node(x, axis=axis)
    return draw.node(x, np.array(axis, draw.dtype(1)), exclusive=draw.flag(), reverse=draw.flag())


def matmul(draw):
    batch, dtype, (m, k, n) = draw.shape(0, 2, empty=False), draw.dtype(), draw.shape(3, 3, empty=False)
    a = draw.choice([(k,), (m, k), (*draw.narrowed(batch), m, k), (*batch, m, k)])
    b = draw.choice([(k,), (k, n), (*draw.narrowed(batch), k, n)])
    return draw.node(draw.tensor(a, dtype), draw.tensor(b, dtype))


def gemm(draw):
    dtype, (m, k, n), flip_a, flip_b = draw.dtype(), draw.shape(3, 3, empty=False), draw.flag(), draw.flag()
    a, b = draw.tensor((k, m) if flip_a else (m, k), dtype), draw.tensor((n, k) if flip_b else (k, n), dtype)
    c = draw.tensor(draw.narrowed((m, n)), dtype) if draw.opset < 11 or draw.flag() else None
    return draw.node(a, b, c, transA=flip_a, transB=flip_b, alpha=draw.choice([1.0, 2.0]), beta=draw.choice([0.0, 3.0]))


def grouped_matmul(draw):
    dtype, (m, k, n, groups, slots), flip = draw.dtype(), draw.shape(5, 5, empty=False), draw.flag()
    weights = draw.tensor((groups, n, k) if flip else (groups, k, n), dtype)
    indices, bias = draw.tensor((m, slots), draw.dtype(2), 0, groups - 1), draw.tensor((groups, n), dtype)
    return draw.node(draw.tensor((m, k), dtype), weights, indices, bias if draw.flag() else None, transB=flip)


def einsum(draw):
    equation = draw.choice(["ij,jk", "ii->i", "ji", "bij, bjk -> bik", "i,i", "...ij,...jk->...ik", "ij,jk,kb->ib"])
    sizes, dtype = dict(zip("bijk.", draw.shape(5, 5, empty=False), strict=True)), draw.dtype()
    terms = equation.replace(" ", "").replace("...", ".").split("->")[0].split(",")
    return draw.node(*(draw.tensor([sizes[letter] for letter in term], dtype) for term in terms), equation=equation)


def determinant(draw):
    size = draw.between(1, 3)
    return draw.node(draw.tensor((*draw.shape(0, 2, empty=False), size, size), draw.dtype(), -1, 1))


DRAWN = {"ArgMax": position, "ArgMin": position, "CumSum": running, "CumProd": running, "LogCumSumExp": running}
DRAWN |= {"MatMul": matmul, "Gemm": gemm, "GroupedMatMul": grouped_matmul, "Einsum": einsum, "Det": determinant}


@pytest.mark.parametrize("op_type", DRAWN)
def test_operator_with_its_own_draw(op_type):
    check_drawn_nodes(op_type, DRAWN[op_type])


@pytest.mark.parametrize("length", [1, 7, 200])
def test_top_k_is_a_stable_sort(length):
    for number in range(25):
        draw = Draw("TopK", number)
        x = draw.tensor((length, draw.between(0, 3)), np.int8, -20, 20).astype(draw.dtype())
        k, largest = draw.between(0, min(length, 9)), draw.opset < 11 or draw.flag()
        inputs, options = draw.node(x, K=[k], k=k, axis=0, largest=int(largest), n_outputs=2)
        values, positions = run_node("TopK", *inputs, **options)
        want = [sorted(range(length), key=column.__getitem__, reverse=largest)[:k] for column in x.T.tolist()]
        assert positions.T.tolist() == want
        assert_same(values, np.take_along_axis(x, positions, 0))


def test_top_k_ranks_nan_as_largest():
    x = np.float32([1, np.nan, np.inf, np.nan, 0])
    assert run_node("TopK", x, int64([4]), n_outputs=2)[1].tolist() == [1, 3, 2, 0]
    assert run_node("TopK", x, int64([4]), n_outputs=2, largest=0)[1].tolist() == [4, 0, 2, 1]


def test_products_over_empty_axes():
    assert_same(run_node("MatMul", np.ones((2, 3, 0)), np.ones((0, 4))), np.zeros((2, 3, 4)))
    assert_same(run_node("Gemm", np.ones((2, 0)), np.ones((0, 3)), np.ones(3)), np.ones((2, 3)))
    assert run_node("CumSum", np.ones((0, 2)), np.int64(0), exclusive=1).shape == (0, 2)


def test_einsum_sums_over_an_ellipsis_that_the_output_lacks():
    x = np.arange(24.0).reshape(2, 3, 4)
    assert_same(run_node("Einsum", x, equation="...i->i"), x.sum((0, 1)))


def test_float16_softmax_rounds_once_and_does_not_overflow():
    x = np.random.default_rng(0).normal(size=(50, 6)).astype(np.float16)
    assert_same(run_node("Softmax", x), run_node("Softmax", x.astype(np.float32)).astype(np.float16), 0, 0)
    assert_same(run_node("Softmax", np.zeros(2**17, np.float16)), np.full(2**17, 2**-17, np.float16), 0, 0)
