"""An SVM's class probabilities, which take a number of iterations that differs from row to row."""

from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, lowering
from onnxloom.compiler.routines.coupling import coupling_kernel
from onnxloom.graph.model import PRIVATE
from onnxloom.kernels.ml.coupling import LEAST_PROBABILITY, TOLERANCE


@lowering("PairwiseCoupling", domain=PRIVATE)
def couple_pairs(wins: Operand, *, classes: int) -> Operand:
    builder = wins.builder
    (rows, pairs) = wins.shape
    expect(classes >= 2 and pairs == classes * (classes - 1) // 2, "it lacks one score for each pair of classes")
    expect(not builder.hidden_axes(wins), "its rows differ in each turn of a loop that runs all its turns at once")
    source = builder.dense(
        wins.map(lambda v: v.cast(FLOAT64).apply("max", LEAST_PROBABILITY).apply("min", 1 - LEAST_PROBABILITY))
    )
    result = builder.new_buffer(FLOAT64, (rows, classes))
    scratch = builder.new_buffer(FLOAT64, (classes + 1, classes))
    kernel = coupling_kernel(builder.target, TOLERANCE)
    arguments = (rows, classes, source, result, scratch)
    builder.call("coupling", kernel, arguments, (result, scratch), 50 * pairs)
    return builder.whole(result).map(lambda v: v.cast(wins.dtype))
