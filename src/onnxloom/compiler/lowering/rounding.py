"""What the products that round their float operand to integers share."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, MAY_ROUND, Expr, parts_of
from onnxloom.compiler.llvm.values import INT32
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.graph.model import Graph
from onnxloom.values import DType

# With fewer, rounding a row costs more than its products gain.
FEWEST_COLUMNS = 16
# It takes an infinity to the end of the range, where a factor of 0 would give NaN.
_LEAST_FACTOR = 2.0**-126
# The inputs that give a size.
_SIZE_INPUTS = dict.fromkeys(("Range", "ConstantOfShape"), slice(None)) | dict.fromkeys(("Expand", "Tile"), slice(1, 2))


def may_use_int16(builder: Builder) -> bool:
    """Without an instruction for it, float32 is quicker."""
    is_allowed = builder.target.matmul_precision == "high" and not builder.decides_size
    return is_allowed and builder.target.abilities.int16_dot_product is not None


def permitting_int16(builder: Builder, term: Expr) -> Expr:
    """Marks the term of a product of two computed tensors. Whether int16 pays is known only once it is tiled."""
    if term.op != "mul" or term.dtype != FLOAT32 or not may_use_int16(builder):
        return term
    has_weights = any(part.op == "read" and part.detail.buffer.array is not None for part in parts_of(term))
    return term if has_weights else replace(term, detail=MAY_ROUND)


def values_deciding_sizes(graph: Graph) -> set[str]:
    """Those from whose numbers a size is computed, as the length of speech is from predicted durations.

    So too for the other heads on the same features. Their rows are repeated to those lengths, error and all.
    """
    found = set[str]()
    for node in reversed(graph.nodes):
        if not node.domain and node.op_type in _SIZE_INPUTS:
            found.update(filter(None, node.inputs[_SIZE_INPUTS[node.op_type]]))
        if not found.isdisjoint(node.outputs) and not node.is_op("Shape", "Size"):
            found.update(node.reads)
    features = found.intersection(name for node in graph.nodes for name in node.outputs)
    return found.union(name for node in graph.nodes if not features.isdisjoint(node.inputs) for name in node.outputs)


def as_factor(inverse_step: Expr) -> Expr:
    """What `rounded` takes. It is worth a buffer, or each vector would wait for a division."""
    return (inverse_step > _LEAST_FACTOR).select(inverse_step, _LEAST_FACTOR)


def rounded(x: Expr, factor: Expr, dtype: DType) -> Expr:
    """The integer nearest to their product, at most the type's largest in magnitude. NaN gives any."""
    largest = int(np.iinfo(dtype).max)
    scaled = x * factor
    scaled = (scaled > -largest).select(scaled, -largest)
    return Expr("narrow", dtype, (Expr("nearest", INT32, ((scaled < largest).select(scaled, largest),)),))


def part_of(word: Expr, place: int, dtype: DType) -> Expr:
    """One of the parts of an int32, as a float."""
    return word.apply("shr", 8 * dtype.itemsize * place).cast(dtype).cast(INT32).cast(FLOAT32)


def with_infinities(
    term: Expr, is_infinite: Expr, word: Expr, dtype: DType, weight: Callable[[int], Expr], peak: Expr | None = None
) -> Expr:
    """Integers cannot tell which results of a row that `is_infinite` are NaN, so that row is summed again in floats.

    There a part of the row's `word` counts only at the end of its range, where it stands for infinity, or for its
    block's `peak`. `weight` gives its partner by its place in the word.
    """
    largest = int(np.iinfo(dtype).max)

    def product(place: int) -> Expr:
        part = part_of(word, place, dtype)
        value = part * (math.inf if peak is None else peak.apply("eq", math.inf).select(peak, 0))
        return part.apply("abs").apply("eq", largest).select(value, 0) * weight(place)

    first, *others = map(product, range(4 // dtype.itemsize))
    return Expr("with_fallback", term.dtype, (term, is_infinite, sum(others, first)))
