"""Finds the kernels that cost more to compile well than they ever cost to run."""

from collections import Counter
from collections.abc import Sequence

from onnxloom.compiler.formulas import product, typical
from onnxloom.compiler.loops.fusion import Fused, Item
from onnxloom.dims import symbols_of

_LEAST_RATIO = 256


def minor_kernels(items: Sequence[Item]) -> set[Fused]:
    """Those whose work, taken together, is nothing beside that of others which grow with the same sizes and more.

    A network's head is such: it runs once for each image, and the convolutions once for each pixel.
    """
    grows_with, work = dict[Fused, frozenset[str]](), Counter[frozenset[str]]()
    for kernel in items:
        if isinstance(kernel, Fused):
            points = product(axis.size for axis in (*kernel.write.axes, *kernel.reduced_axes))
            grows_with[kernel] = symbols = frozenset(symbols_of(points))
            work[symbols] += typical(points)
    above = {own: sum(amount for other, amount in work.items() if own < other) for own in work}
    return {kernel for kernel, own in grows_with.items() if own and work[own] * _LEAST_RATIO < above[own]}
