"""A LabelEncoder from numbers to numbers: one read of a table if its keys lie close together, or else a search."""

from dataclasses import replace

import numpy as np

from onnxloom.compiler.formulas import INT64, Expr, Index, literal
from onnxloom.compiler.lowering.elementwise import is_nan
from onnxloom.compiler.lowering.movement import gather
from onnxloom.compiler.lowering.operand import Operand, is_native
from onnxloom.compiler.lowering.registry import expect, lowering, validating
from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.encoders import decode_label_encoder
from onnxloom.values import Tensor

_LARGEST_TABLE = 1 << 16


@lowering("LabelEncoder", since=2, domain=ML)
def label_encoder(x: Operand, *, node: Node) -> Operand:
    with validating():
        keys, values = decode_label_encoder(node)
    expect(is_native(x.dtype) and is_native(keys.dtype), "its keys are not numbers")
    expect(is_native(values.dtype), "its values are not numbers")
    if not keys.size:
        return x.builder.constant(values.reshape(())).view(x.shape, lambda _: ())
    # The last of equal keys wins. NaN sorts last.
    keys, from_end = np.unique(keys[::-1], return_index=True)
    values = np.append(values[-2::-1][from_end], values[-1])
    close = x.dtype.kind == keys.dtype.kind == "i" and int(keys[-1]) - int(keys[0]) < max(_LARGEST_TABLE, 4 * keys.size)
    table, places = _by_offset(x, keys, values) if close else (values, _searched(x, keys))
    return gather(x.builder.constant(table), replace(places, limit=table.size), axis=0)


def _by_offset(x: Operand, keys: Tensor, values: Tensor) -> tuple[Tensor, Operand]:
    low, high = int(keys[0]), int(keys[-1])
    table = np.full(high - low + 2, values[-1])
    table[keys.astype(INT64) - low] = values[:-1]
    wide = x.map(lambda v: v.cast(INT64))
    return table, wide.map(lambda v: (v < low).apply("or", v > high).select(table.size - 1, v - low))


def _searched(x: Operand, keys: Tensor) -> Operand:
    """The place of each element among the sorted keys, or their number if it is none of them."""
    dtype = np.promote_types(x.dtype, keys.dtype)
    table = x.builder.constant(keys.astype(dtype))

    def place_of(value: Expr) -> Expr:
        value = value.cast(dtype)
        place = literal(0, INT64)
        span = keys.size
        while half := span // 2:
            middle = place + half
            place = table.at([Index.of(middle)]).apply("le", value).select(middle, place)
            span -= half
        found = table.at([Index.of(place)]).apply("eq", value).select(place, keys.size)
        return is_nan(value).select(keys.size - 1, found) if np.isnan(keys[-1]) else found

    return x.map(place_of)
