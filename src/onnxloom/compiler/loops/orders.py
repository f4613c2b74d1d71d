"""Passes on a reader's wish for an innermost axis, so that the element-wise work before it need not change orders."""

from collections.abc import Sequence

from onnxloom.compiler.formulas import Read
from onnxloom.compiler.loops.fusion import Fused, Item


def pass_on_orders(items: Sequence[Item]) -> None:
    for kernel in reversed(items):
        if isinstance(kernel, Fused) and not kernel.reduced_axes:
            written = Read(kernel.write.target, kernel.write.indices)
            for place in kernel.reads:
                take_order(place, written)


def take_order(place: Read, other: Read) -> None:
    """Gives the buffer of `place` the innermost axis that the other's has been asked for, if it has no wish itself."""
    if other.buffer.innermost is not None and place.buffer.innermost is None and not (place.buffer.dense or other.flat):
        axes = other.indices[other.buffer.innermost].axes
        place.buffer.innermost = next(
            (n for n, index in enumerate(place.indices) if axes and axes[-1] in index.terms), None
        )
