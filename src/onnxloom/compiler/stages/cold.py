"""Finds the cold kernels: those that cost more to compile well than they ever cost to run."""

from collections import Counter

from onnxloom.compiler.formulas import product, typical
from onnxloom.compiler.statements import Block, Tiled, Write
from onnxloom.dims import symbols_of

_LEAST_RATIO = 256


def cold_nests(block: Block) -> set[Write]:
    """Those whose work, taken together, is nothing beside that of others which grow with the same sizes and more.

    A network's head is such: it runs once for each image, and the convolutions once for each pixel.
    """
    grows_with: dict[Write, frozenset[str]] = {}
    work = Counter[frozenset[str]]()
    for statement in block:
        for nest in statement.nests if isinstance(statement, Tiled) else [statement]:
            if isinstance(nest, Write):
                points = product(axis.size for axis in (*nest.axes, *nest.reduced_axes))
                grows_with[nest] = symbols_of(points)
                work[grows_with[nest]] += typical(points)
    above = {own: sum(amount for other, amount in work.items() if own < other) for own in work}
    return {nest for nest, own in grows_with.items() if own and work[own] * _LEAST_RATIO < above[own]}
