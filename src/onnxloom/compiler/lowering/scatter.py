"""ScatterElements, ScatterND and TensorScatter. Updates may collide, so they land one at a time, in order."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import (
    INT64,
    Expr,
    Index,
    Position,
    Shape,
    dense_strides,
    flat_index,
    index_value,
    product,
)
from onnxloom.compiler.lowering.elementwise import integer_division
from onnxloom.compiler.lowering.measuring import keeping_checks
from onnxloom.compiler.lowering.movement import index_into, tuple_pickers
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import (
    axis_in,
    expect,
    expect_kind,
    expect_shape,
    lowering,
    pointwise,
    replaced,
)
from onnxloom.compiler.routines.scatter import scatter_kernel
from onnxloom.graph.element_types import HALVES

_OPERATIONS = {"none": None, "add": "add", "mul": "mul", "max": "max", "min": "min"}
_BOOLEAN_OPERATIONS = {"none": None, "add": "or", "mul": "and", "max": "or", "min": "and"}


@lowering("Scatter", "ScatterElements")
def scatter_elements(x: Operand, indices: Operand, updates: Operand, *, axis: int, reduction: str = "none") -> Operand:
    axis = axis_in(axis, x.rank)
    expect_shape(updates, indices.shape, "updates")
    for other in set(range(x.rank)) - {axis}:
        x.builder.at_most(indices.shape[other], x.shape[other])
    pick = index_into(x.shape[axis], indices)
    return _scattered(x, _places(x, indices.shape, lambda at: replaced(at, axis, pick(at))), updates, reduction)


@lowering("ScatterND")
def scatter_nd(x: Operand, indices: Operand, updates: Operand, *, reduction: str = "none") -> Operand:
    expect(indices.rank, "its indices are a scalar")
    # The ranks tell how long a tuple is.
    depth = x.builder.equal(indices.shape[-1], x.rank - updates.rank + indices.rank - 1)
    tuples, pickers = tuple_pickers(x.shape, indices.view((*indices.shape[:-1], depth), lambda at: at))
    expect_shape(updates, (*tuples.shape, *x.shape[len(pickers) :]), "updates")
    return _scattered(x, _places(x, tuples.shape, lambda at: [pick(at) for pick in pickers]), updates, reduction)


@lowering("TensorScatter")
def tensor_scatter(cache: Operand, update: Operand, starts: Operand | None = None, *, axis: int, mode: str) -> Operand:
    builder = cache.builder
    axis = axis_in(axis, cache.rank)
    expect(axis > 0 and update.rank == cache.rank, "its update does not fit its cache")
    expect(mode in ("linear", "circular"), f"its mode {mode!r} is unknown")
    expect_shape(update, (*cache.shape[:axis], update.shape[axis], *cache.shape[axis + 1 :]), "update")
    builder.at_most(update.shape[axis], cache.shape[axis])
    if starts is not None:
        expect_shape(starts, cache.shape[:1], "list of starts")
    longest = index_value(cache.shape[axis])

    def target(at: Position) -> Position:
        place = index_value(at[axis]) + (0 if starts is None else starts.at(at[:1]).cast(INT64))
        # A negative place counts from the end, which only a circle allows.
        place = (
            place.apply("rem", longest.apply("max", 1)) if mode == "circular" else (place < 0).select(longest, place)
        )
        return [*at[:axis], Index.of(Expr("checked", INT64, (place,), cache.shape[axis]))]

    return _scattered(cache, _places(cache, update.shape[: axis + 1], target), update, "none")


def _places(x: Operand, shape: Shape, target: Callable[[Position], Position]) -> Operand:
    """Where in the dense memory of `x` each update, or each run of them, starts."""

    def place(at: Position) -> Expr:
        position = target(at)
        start = index_value(flat_index(position, dense_strides(x.shape)[: len(position)]))
        # An empty run starts at 0 whatever its indices.
        checks = (term for index in position for term in index.terms if isinstance(term, Expr))
        return keeping_checks(start, *checks) if 0 in x.shape else start

    return x.builder.compute(shape, place)


def _scattered(x: Operand, places: Operand, updates: Operand, reduction: str) -> Operand:
    builder = x.builder
    operations = _BOOLEAN_OPERATIONS if x.dtype.kind == "b" else _OPERATIONS
    expect(x.dtype == updates.dtype, "its updates differ from its data in type")
    if reduction == "mean":
        return _scattered_mean(x, places, updates)
    expect(reduction in operations, f"its reduction {reduction!r} is unknown")
    hidden = builder.hidden_axes(x, places, updates)
    size = product(x.shape)
    turns = [axis.size for axis in hidden]

    def in_all_turns(operand: Operand) -> Operand:
        return Operand(builder, (*hidden, *operand.axes), operand.value).view((*turns, *operand.shape), lambda at: at)

    count = product((*turns, *places.shape))
    width = product(updates.shape[places.rank :])
    if hidden:
        starts = builder.formula(turns, lambda at: index_value(flat_index(at, dense_strides(turns)) * size))
        own = in_all_turns(places)
        places = builder.compute(own.shape, lambda at: own.at(at) + starts.at(at[: len(turns)]))
    sources = [builder.dense(operand) for operand in (in_all_turns(x), places, in_all_turns(updates))]
    result = builder.new_buffer(x.dtype, (*turns, *x.shape))
    moved = np.dtype(np.uint16) if x.dtype in HALVES else x.dtype
    kernel = scatter_kernel(builder.target, moved, operations[reduction], width == 1)
    # As a single row, so that it is never cut into blocks.
    arguments = (1, product(result.shape), count, width, *sources, result)
    builder.call(
        "scatter",
        kernel,
        arguments,
        (result,),
        size + 4 * count * width,
        in_place=((sources[0], result),),
        is_idempotent=reduction == "none",
    )
    return builder.whole(result, hidden)


def _scattered_mean(x: Operand, places: Operand, updates: Operand) -> Operand:
    """Each term is divided first, so that a mean is found even where the sum would overflow."""
    expect_kind(x, "fiu")
    builder = x.builder
    wide = np.dtype(f"{x.dtype.kind}8")
    one = builder.constant(np.ones((), wide))
    counts = _scattered(one.view(x.shape, lambda _: ()), places, one.view(updates.shape, lambda _: ()), "add")
    flat = builder.reshape(counts, [product(x.shape)])
    run = dense_strides(updates.shape[places.rank :])

    def total(share: Callable[[Expr, Expr], Expr]) -> Operand:
        def of_update(at: Position) -> Expr:
            place = Index.of(places.at(at[: places.rank])) + flat_index(at[places.rank :], run)
            return share(updates.at(at).cast(wide), flat.at([place]))

        own = pointwise(lambda value, count: share(value.cast(wide), count), x, counts)
        return _scattered(own, places, builder.compute(updates.shape, of_update), "add")

    if x.dtype.kind == "f":
        return total(Expr.__truediv__).map(lambda value: value.cast(x.dtype))
    # The mean of integers is rounded down.
    wholes, rests = (total(partial(integer_division, op)) for op in ("div", "rem"))

    def joined(whole: Expr, rest: Expr, count: Expr) -> Expr:
        rounded_down = integer_division("div", (rest < 0).select(rest - count + 1, rest), count)
        return (whole + rounded_down).cast(x.dtype)

    return pointwise(joined, wholes, rests, counts)
