"""The raw scores of a tree ensemble. What follows them is expanded into standard operators, and fused."""

from dataclasses import replace

from onnxloom.compiler.formulas import FLOAT32
from onnxloom.compiler.loops.packing import constant_buffer
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, lowering
from onnxloom.compiler.routines.forest import native_forest
from onnxloom.forests.table import TREE_OPERATORS, decode_trees
from onnxloom.graph.model import ML, PRIVATE, Node


@lowering(*TREE_OPERATORS, domain=PRIVATE)
def tree_scores(x: Operand, *, node: Node) -> Operand:
    builder = x.builder
    table = decode_trees(replace(node, domain=ML))
    expect(not builder.hidden_axes(x), "its rows differ in each turn of a loop that runs all its turns at once")
    forest = native_forest(table, FLOAT32 if x.dtype == FLOAT32 else FLOAT64, builder.target)
    builder.at_most(max(table.width, 1), x.shape[1])
    rows = builder.dense(x if x.dtype == forest.dtype else x.map(lambda v: v.cast(forest.dtype)))
    scores = builder.new_buffer(FLOAT64, (x.shape[0], table.n_targets))
    scratch = builder.new_buffer(forest.memory.dtype, (forest.scratch_bytes,))
    arguments = (*x.shape, rows, scores, scratch, constant_buffer(forest.memory))
    builder.call(forest.label, forest.kernel, arguments, (scores, scratch), forest.work, best_rows=forest.best_rows)
    result = builder.whole(scores)
    return result.map(lambda v: v / table.roots.size) if table.aggregate == "AVERAGE" else result
