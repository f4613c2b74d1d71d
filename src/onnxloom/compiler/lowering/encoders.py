"""A LabelEncoder from integers that lie close together to numbers, as one read of a table."""

import numpy as np

from onnxloom.compiler.formulas import INT64
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.movement import gather
from onnxloom.compiler.lowering.registry import expect, lowering, validating
from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.encoders import decode_label_encoder

_LARGEST_TABLE = 1 << 16


@lowering("LabelEncoder", since=2, domain=ML)
def label_encoder(x: Operand, *, node: Node) -> Operand:
    with validating():
        keys, values = decode_label_encoder(node)
    expect(x.dtype.kind == keys.dtype.kind == "i" and keys.size, "its keys are not integers")
    expect(values.dtype.kind in "if", "its values are not numbers")
    low, high = int(keys.min()), int(keys.max())
    expect((size := high - low + 1) < max(_LARGEST_TABLE, 4 * keys.size), "its keys lie far apart")
    table = np.full(size + 1, values[-1])
    table[keys.astype(INT64) - low] = values[:-1]
    wide = x.map(lambda v: v.cast(INT64))
    places = wide.map(lambda v: (v < low).apply("or", v > high).select(size, v - low))
    return gather(x.builder.constant(table), places, axis=0)
