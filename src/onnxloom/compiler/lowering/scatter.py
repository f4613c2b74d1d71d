"""ScatterElements and ScatterND. Updates may collide, so they land one at a time, in order."""

from collections.abc import Callable

import numpy as np

from onnxloom.compiler.formulas import Expr, Index, Position, dense_strides, flat_index, index_value, product
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.measuring import keeping_checks
from onnxloom.compiler.lowering.movement import index_into, tuple_pickers
from onnxloom.compiler.lowering.registry import (
    axis_in,
    expect,
    expect_float,
    expect_shape,
    lowering,
    pointwise,
    replaced,
)
from onnxloom.compiler.routines.scatter import scatter_kernel

_OPERATIONS = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}
_BOOLEAN_OPERATIONS = {"none": None, "add": "or", "mul": "and", "max": "or", "min": "and"}


@lowering("Scatter", "ScatterElements")
def scatter_elements(x: Operand, indices: Operand, updates: Operand, *, axis: int, reduction: str = "none") -> Operand:
    axis = axis_in(axis, x.rank)
    expect_shape(updates, indices.shape, "updates")
    for other in set(range(x.rank)) - {axis}:
        x.builder.at_most(indices.shape[other], x.shape[other])
    pick = index_into(x.shape[axis], indices)
    return _scattered(x, _places(x, indices, lambda at: replaced(at, axis, pick(at))), updates, reduction)


@lowering("ScatterND")
def scatter_nd(x: Operand, indices: Operand, updates: Operand, *, reduction: str = "none") -> Operand:
    tuples, pickers = tuple_pickers(x.shape, indices)
    expect_shape(updates, (*tuples.shape, *x.shape[len(pickers) :]), "updates")
    return _scattered(x, _places(x, tuples, lambda at: [pick(at) for pick in pickers]), updates, reduction)


def _places(x: Operand, like: Operand, target: Callable[[Position], Position]) -> Operand:
    """Where in the dense memory of `x` each update, or each run of them, starts."""

    def place(at: Position) -> Expr:
        position = target(at)
        start = index_value(flat_index(position, dense_strides(x.shape)[: len(position)]))
        # An empty run starts at 0 whatever its indices.
        checks = (term for index in position for term in index.terms if isinstance(term, Expr))
        return keeping_checks(start, *checks) if 0 in x.shape else start

    return x.builder.compute(like.shape, place)


def _scattered(x: Operand, places: Operand, updates: Operand, reduction: str) -> Operand:
    builder, operations = x.builder, _BOOLEAN_OPERATIONS if x.dtype.kind == "b" else _OPERATIONS
    expect(x.dtype == updates.dtype, "its updates differ from its data in type")
    expect(not builder.hidden_axes(x, places, updates), "it is inside a loop that runs all at once")
    if reduction == "mean":
        return _scattered_mean(x, places, updates)
    expect(reduction in operations, f"its reduction {reduction!r} is unknown")
    sources = [builder.dense(operand) for operand in (x, places, updates)]
    size, count, width = product(x.shape), product(places.shape), product(updates.shape[places.rank :])
    result = builder.new_buffer(x.dtype, x.shape)
    kernel = scatter_kernel(builder.target, x.dtype, operations[reduction])
    # As a single row, so that it is never cut into blocks.
    arguments = (1, size, count, width, *sources, result)
    builder.call("scatter", kernel, arguments, (result,), size + 4 * count * width)
    return builder.whole(result)


def _scattered_mean(x: Operand, places: Operand, updates: Operand) -> Operand:
    """Each term is divided first, so that a mean is found even where the sum would overflow."""
    expect_float(x)
    one = x.builder.constant(np.ones((), FLOAT64))
    counts = _scattered(one.view(x.shape, lambda _: ()), places, one.view(updates.shape, lambda _: ()), "add")
    flat, run = x.builder.reshape(counts, [product(x.shape)]), dense_strides(updates.shape[places.rank :])

    def share(at: Position) -> Expr:
        place = Index.of(places.at(at[: places.rank])) + flat_index(at[places.rank :], run)
        return updates.at(at).cast(FLOAT64) / flat.at([place])

    own = pointwise(lambda value, count: value.cast(FLOAT64) / count, x, counts)
    return _scattered(own, places, x.builder.compute(updates.shape, share), "add").map(lambda v: v.cast(x.dtype))
