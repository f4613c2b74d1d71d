"""How lowering rules are registered and written.

A rule is a plain function, like a kernel: an `Operand` for each input by position, and attributes by keyword. It may
also ask for the `builder`, for `shapes` (those that inference gives its outputs), for `lower_body`, `measure` and
`run_seed`. It returns an operand for each output, or raises UnsupportedError to leave the node to its NumPy kernel,
which also words the error of an invalid node. Any other exception is a bug. Any size may be 0.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from onnxloom.compiler.formulas import Expr, Index, Position, Shape, UnsupportedError
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.dims import Size
from onnxloom.graph.element_types import HALVES
from onnxloom.graph.model import Graph
from onnxloom.opset.axes import positive_axes
from onnxloom.opset.registry import Registry
from onnxloom.values import dtype_name

lowering = Registry("onnxloom.compiler.lowering")

# An input in later opsets, and an attribute in earlier ones.
Integers: TypeAlias = Operand | Sequence[int] | int | None
Shapes: TypeAlias = Sequence[Shape]
LowerBody: TypeAlias = Callable[[Graph, Sequence[Operand]], list[Operand]]
# Makes a size of one int64 that native code has computed, and that is not negative.
Measure: TypeAlias = Callable[[Operand], Size]
# Gives an int64 that is drawn anew for each run.
RunSeed: TypeAlias = Callable[[], Operand]


def expect(condition: object, reason: str = "") -> None:
    """`reason` completes "The node runs on NumPy because ..."."""
    if not condition:
        raise UnsupportedError(reason)


def expect_float(*operands: Operand | Expr) -> None:
    for operand in operands:
        expect_kind(operand, "f")


def expect_kind(operand: Operand | Expr, kinds: str) -> None:
    expect(
        operand.dtype.kind in kinds and operand.dtype not in HALVES,
        f"it has no native form for {dtype_name(operand.dtype)}",
    )


def expect_unbatched(first: Operand, *others: Operand | None) -> None:
    """For a routine that knows nothing of hidden axes. The loop around it then runs turn by turn."""
    expect(not first.builder.hidden_axes(first, *filter(None, others)), "it is inside a loop that runs all at once")


@contextmanager
def validating() -> Iterator[None]:
    """Around code that is shared with the kernels, and that refuses an invalid node with ValueError."""
    try:
        yield
    except ValueError as error:
        raise UnsupportedError(f"it is invalid: {error}") from None


def axes_in(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    with validating():
        return positive_axes(axes, rank)


def axis_in(axis: int, rank: int) -> int:
    return axes_in([axis], rank)[0]


def result_shape(shapes: Shapes) -> Shape:
    expect(shapes, "the rank of its result depends on data")
    return shapes[0]


def expect_shape(operand: Operand, shape: Sequence[Size], name: str) -> None:
    expect(operand.rank == len(shape), f"its {name} is not of rank {len(shape)}")
    for given, wanted in zip(operand.shape, shape, strict=True):
        operand.builder.equal(given, wanted)


def sizes_in(given: Integers) -> tuple[Size, ...]:
    """The entries of a small tensor, which must be known as formulas."""
    if not isinstance(given, Operand):
        return (given,) if isinstance(given, int) else tuple(given or ())
    values = given.known.values
    if values is None or any(value is None for value in values.flat):
        raise UnsupportedError("its sizes or positions depend on data")
    return tuple(values.flat)


def integers_in(given: Integers) -> tuple[int, ...]:
    sizes = sizes_in(given)
    integers = tuple(size for size in sizes if isinstance(size, int))
    expect(len(integers) == len(sizes), "an axis, step or count of it is not constant")
    return integers


def pointwise(function: Callable[..., Expr], *operands: Operand) -> Operand:
    builder = operands[0].builder
    shape = builder.broadcast(*(operand.shape for operand in operands))
    return builder.compute(shape, lambda at: function(*(operand.at(at) for operand in operands)))


def replaced(position: Position, axis: int, *indices: Index) -> Position:
    return [*position[:axis], *indices, *position[axis + 1 :]]


def along(operand: Operand, axis: int, rank: int) -> Operand:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank`."""
    expect(operand.rank == 1, "a parameter of it is not a vector")
    return operand.view((*operand.shape, *(1,) * (rank - axis - 1)), lambda at: at[:1])
