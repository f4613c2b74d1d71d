"""Matrix products and determinants."""

import math

import numpy as np

from onnxloom.graph.model import MICROSOFT
from onnxloom.kernels.operands import check_broadcasts_to, check_same_dtype
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widen, widened
from onnxloom.values import Tensor


@kernel("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    check_same_dtype(a, b)
    return wide_product(a, b).astype(a.dtype, copy=False)


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product, with half precision left as float32."""
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError("a scalar is no matrix")
    columns, rows = a.shape[-1], b.shape[max(b.ndim - 2, 0)]
    if columns != rows:
        raise ValueError(f"cannot multiply {columns} columns against {rows} rows")
    a, b = widen(a), widen(b)
    if a.ndim > 2 and b.ndim == 2:
        # One large product is faster than one for each batch.
        return (a.reshape(math.prod(a.shape[:-1]), columns) @ b).reshape(*a.shape[:-1], b.shape[1])
    if any(m != n and 1 not in (m, n) for m, n in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)):
        raise ValueError(f"the batches {list(a.shape[:-2])} and {list(b.shape[:-2])} do not broadcast")
    return a @ b


@kernel("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    check_same_dtype(a, b, a if c is None else c)
    if b.ndim != 2:
        raise ValueError(f"B must be a matrix, and has rank {b.ndim}")
    y = _scaled(wide_product(a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b), alpha)
    if c is not None and beta != 0:
        check_broadcasts_to(c, y.shape, "bias")
        y = y + _scaled(widen(c), beta)
    return y.astype(a.dtype, copy=False)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    exact = x.dtype.kind in "iu" and factor == int(factor)
    return x * (np.int64(factor).astype(x.dtype) if exact else factor)


@kernel("GroupedMatMul")
def grouped_matmul(x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int) -> Tensor:
    check_same_dtype(x, weights)
    if (x.ndim, weights.ndim, groups.ndim) != (2, 3, 2) or len(groups) != len(x):
        raise ValueError("it needs an input [M, K], a stack of weight matrices, and indices [M, S]")
    weights = weights.swapaxes(1, 2) if transB else weights
    count, _, width = weights.shape
    if ((groups < 0) | (groups >= count)).any():
        raise ValueError(f"a group index lies outside the {count} groups")
    if bias is not None and bias.shape != (count, width):
        raise ValueError(f"the bias must have shape [{count}, {width}]")
    result = np.empty_like(x, shape=(*groups.shape, width))
    for group in np.unique(groups).tolist():
        rows, slots = np.nonzero(groups == group)
        product = wide_product(x[rows], weights[group])
        result[rows, slots] = product if bias is None else product + widen(bias[group])
    return result


@kernel("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    check_same_dtype(*operands)
    terms, arrow, output = equation.replace(" ", "").partition("->")
    # NumPy will not sum over an ellipsis, so it is kept and summed afterwards.
    dropped = "..." if arrow and "..." in terms and "..." not in output else ""
    result = np.einsum(terms + arrow + dropped + output, *map(widen, operands), optimize=len(operands) > 1)
    if dropped:
        result = result.sum(tuple(range(result.ndim - len(output))))
    return result.astype(operands[0].dtype, copy=False)


@kernel("Det")
@widened
def determinant(x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError("it needs square matrices")
    return np.linalg.det(x)


@kernel("Inverse", domain=MICROSOFT)
@widened
def inverse(x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or x.dtype.kind != "f":
        raise ValueError("it needs square matrices of floats")
    try:
        return np.linalg.inv(x)
    except np.linalg.LinAlgError:
        raise ValueError("a matrix is singular, and has no inverse") from None
