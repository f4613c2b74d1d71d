"""What the rules of neural networks ask of their operands."""

from collections.abc import Sequence

from onnxloom.dims import Size
from onnxloom.opset.windows import Window
from onnxloom.shapes.context import Context
from onnxloom.shapes.result import UNKNOWN, ShapeResult


def dims_of(x: ShapeResult, rank: int) -> tuple[Size, ...]:
    """The sizes of an operand that must have this rank."""
    if x.shape is not None and len(x.shape) != rank:
        raise ValueError(f"{x} must have rank {rank}")
    return (UNKNOWN,) * rank if x.shape is None else x.shape


def channels_first(x: ShapeResult) -> tuple[Size, Size, tuple[Size, ...]]:
    """The batch, the channels and the spatial sizes."""
    if x.rank < 2:
        raise ValueError("it needs a batch axis and a channel axis")
    return x.dims[0], x.dims[1], x.dims[2:]


def require_shape(context: Context, x: ShapeResult | None, *shape: Size) -> None:
    """Requires `x` to have this shape, if it is given."""
    if x:
        context.equal_shapes(dims_of(x, len(shape)), shape)


def window_counts(context: Context, windows: Sequence[Window], sizes: Sequence[Size]) -> list[Size]:
    """How many windows fit along each axis, which must not be negative."""
    counts = [window.count(size) for window, size in zip(windows, sizes, strict=True)]
    for count in counts:
        require_size(context, count)
    return counts


def require_size(context: Context, size: Size) -> None:
    if UNKNOWN.symbols.isdisjoint(getattr(size, "symbols", ())) and not context.is_nonnegative(size):
        context.at_most(0, size)
        context.assume_nonnegative(size)


def known(size: Size | None) -> Size:
    """An entry of a shape-like tensor, as a size that arithmetic can carry along."""
    return UNKNOWN if size is None else size
