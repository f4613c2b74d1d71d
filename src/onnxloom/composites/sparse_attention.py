"""SparseAttention: causal attention in which each block of queries sees only some blocks of keys."""

import numpy as np

from onnxloom.composites.attention import attention, merge_heads
from onnxloom.composites.decoding import query_key_value
from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.rotary import rotated
from onnxloom.composites.values import Var, arange, at_most, check_shape, differs, fixed_size, where
from onnxloom.graph.model import MICROSOFT


def _visible_blocks(rows: Var, columns: Var) -> Var:
    """(layouts, blocks, blocks) of flags, from compressed sparse rows."""
    rows, columns, layouts = rows.cast(np.int64), columns.cast(np.int64), rows.sizes([0])
    blocks, entries = rows.sizes([1]) - 1, columns.sizes([1])
    # An entry's row is the number of rows that end at or before it. So the padding gets a row of its own.
    ends = at_most(rows.op("Slice", [1], blocks + 1, [1]), columns.size(1))
    marks = rows.like(0).op("Expand", rows.tape.vector(layouts, entries + 1))
    marks = marks.op("ScatterElements", ends, rows.like(1).expand_like(ends), axis=1, reduction="add")
    row_of = marks.op("CumSum", 1).op("Slice", [0], entries, [1])
    places = row_of * blocks + at_most(where(row_of < blocks, columns, 0), rows.size(1) - 2)
    hidden = rows.tape.constant(False, np.bool_).op("Expand", rows.tape.vector(layouts, (blocks + 1) * blocks))
    flags = hidden.op("ScatterElements", places, hidden.like(True).expand_like(places), axis=1)
    return flags.reshape(0, blocks + 1, blocks).op("Slice", [0], blocks, [1])


@composite("SparseAttention", domain=MICROSOFT)
def sparse_attention(
    query: Var,
    key: Var | None,
    value: Var | None,
    past_key: Var,
    past_value: Var,
    rows: Var,
    columns: Var,
    total_length: Var,
    lengths: Var,
    cos: Var | None = None,
    sin: Var | None = None,
    *,
    do_rotary: int,
    kv_num_heads: int,
    num_heads: int,
    rotary_interleaved: int,
    scale: float,
    sparse_block_size: int,
    is_body: bool = False,
) -> Outputs:
    q, k, v = query_key_value(query, key, value, num_heads, kv_num_heads)
    check_shape(rows, "block_row_indices", None, None)
    check_shape(columns, "block_col_indices", rows.shape[0], None)
    if sparse_block_size < 1 or rows.shape[0] == 0 or differs(num_heads % rows.shape[0], 0):
        raise ValueError("it needs a positive sparse_block_size, and a number of layouts that divides num_heads")
    total, ends = total_length.cast(np.int64).reshape(), lengths.cast(np.int64).reshape(q.sizes([0]))
    total = at_most(total, past_key.size(2))
    # Only a first prompt is longer than its sequence, by the padding on its right.
    starts = at_most((ends - q.size(2)).op("Max", 0), total - q.size(2))
    positions = starts.unsqueeze(1) + arange(q.size(2))
    if do_rotary:
        if not cos or not sin:
            raise ValueError("do_rotary needs a cos_cache and a sin_cache")
        size = 2 * fixed_size(cos, -1, "cos_cache")
        q, k = (rotated(x, positions, cos, sin, rotary_interleaved, size) for x in (q, k))
    if is_body:
        present = [past.op("TensorScatter", new, starts) for past, new in ((past_key, k), (past_value, v))]
    else:  # A gradient's opset may be too old for TensorScatter.
        places = positions.unsqueeze(1, 3).expand_like(k)
        present = [past.op("ScatterElements", places, new, axis=2) for past, new in ((past_key, k), (past_value, v))]
    k, v = (cache.op("Slice", [0], total.unsqueeze(0), [2]) for cache in present)
    by_query = _visible_blocks(rows, columns).op("Gather", positions / sparse_block_size, axis=1).swap(0, 1)
    by_head = by_query.op("Gather", q.like(range(num_heads)).op("Mod", rows.size(0)), axis=1)
    visible = by_head.op("Gather", arange(k.size(2)) / sparse_block_size, axis=3)
    y, *_ = attention(q, k, v, visible, lengths=starts + q.size(2), is_causal=1, scale=scale or None, is_body=is_body)
    assert y
    return merge_heads(y), *present
