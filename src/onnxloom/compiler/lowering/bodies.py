"""An operator with no rule of its own is lowered as its function body: its composite, or the one in its schema."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxloom.compiler.formulas import UnsupportedError
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import LowerBody, lowering, validating
from onnxloom.graph.model import MICROSOFT, Graph, Node
from onnxloom.graph.rewrite import rename, with_unique_names
from onnxloom.opset.functions import schema_body
from onnxloom.passes.fold import fold_constants
from onnxloom.passes.prune import prune
from onnxloom.shapes.result import ShapeResult


def function_body(node: Node, inputs: Sequence[ShapeResult | None]) -> Graph:
    """It has an input for each that `node` does not omit, and no name that the graph has."""
    with validating():
        body = schema_body(node, [x.to_type() if x else None for x in inputs])
    if body is None:
        raise UnsupportedError("it has no function body for these inputs and attributes")
    given = {info: x for info, x in zip(body.inputs, inputs, strict=True) if x}
    # A product has its fastest form only if it can see that its weights are constant, after a Transpose too.
    constants = {info.name: x.array for info, x in given.items() if x.array is not None}
    folded = fold_constants(
        with_unique_names(replace(body, inputs=(), initializers={**body.initializers, **constants}))
    )
    own = {name: tensor for name, tensor in folded.initializers.items() if name not in constants}
    body = prune(replace(folded, inputs=tuple(given), initializers=own))
    prefix = next(filter(None, node.outputs), "")
    return rename(body, lambda name: f"{prefix}##{name}")


@lowering("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(*inputs: Operand | None, node: Node, lower_body: LowerBody) -> tuple[Operand, ...]:
    """Native code has no 4-bit type. A loaded table holds each value in a byte anyway."""

    def in_bytes(x: Operand) -> Operand:
        narrow = x.known.array is not None and x.dtype.name in ("int4", "uint4")
        return x.builder.constant(np.asarray(x.known.array, np.int8)) if narrow else x

    operands = [x and in_bytes(x) for x in inputs]
    body = function_body(node, [ShapeResult.tensor(x.dtype, x.shape) if x else None for x in operands])
    return tuple(lower_body(body, [x for x in operands if x]))
