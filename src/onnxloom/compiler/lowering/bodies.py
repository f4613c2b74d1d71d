"""An operator with no rule of its own is lowered as its function body: its composite, or the one in its schema."""

from dataclasses import replace

import numpy as np

from onnxloom.compiler.formulas import UnsupportedError
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.registry import LowerBody, lowering, validating
from onnxloom.graph.model import MICROSOFT, Node
from onnxloom.graph.rewrite import rename, with_unique_names
from onnxloom.opset.functions import has_schema_body, schema_body
from onnxloom.passes.fold import fold_constants
from onnxloom.passes.prune import prune
from onnxloom.shapes.result import ShapeResult


@lowering.fallback(has_schema_body)
def through_body(*inputs: Operand | None, node: Node, lower_body: LowerBody) -> tuple[Operand, ...]:
    with validating():
        body = schema_body(node, [ShapeResult.tensor(x.dtype, x.shape).to_type() if x else None for x in inputs])
    if body is None:
        raise UnsupportedError("it has no function body for these inputs and attributes")
    given = {info: x for info, x in zip(body.inputs, inputs, strict=True) if x}
    # A product has its fastest form only if it can see that its weights are constant, after a Transpose too.
    constants = {info.name: x.known.array for info, x in given.items() if x.known.array is not None}
    folded = fold_constants(
        with_unique_names(replace(body, inputs=(), initializers={**body.initializers, **constants}))
    )
    own = {name: tensor for name, tensor in folded.initializers.items() if name not in constants}
    body, prefix = prune(replace(folded, inputs=tuple(given), initializers=own)), next(filter(None, node.outputs), "")
    return tuple(lower_body(rename(body, lambda name: f"{prefix}##{name}"), [*given.values()]))


@lowering("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(*inputs: Operand | None, node: Node, lower_body: LowerBody) -> tuple[Operand, ...]:
    """Native code has no 4-bit type. A loaded table holds each value in a byte anyway."""

    def in_bytes(x: Operand) -> Operand:
        narrow = x.known.array is not None and x.dtype.name in ("int4", "uint4")
        return x.builder.constant(np.asarray(x.known.array, np.int8)) if narrow else x

    return through_body(*(x and in_bytes(x) for x in inputs), node=node, lower_body=lower_body)
