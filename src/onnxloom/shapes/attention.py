"""Attention, and rotary position embeddings."""

from typing import Any

from onnxloom.dims import Size
from onnxloom.kernels.attention import PREVIEW
from onnxloom.shapes.context import Context
from onnxloom.shapes.layout import dims_of, require_shape
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult

Heads = tuple[Size, ...]


def _split_heads(x: ShapeResult, heads: int | None, context: Context) -> Heads:
    """The batch, the heads, the length and the size of a head."""
    if x.rank == 4:
        return x.dims
    batch, length, hidden = dims_of(x, 3)
    if not heads:
        raise ValueError("an input of rank 3 needs the number of heads")
    return batch, heads, length, context.divisible(hidden, heads)


def _attended(q: Heads, k: Heads, v: Heads, context: Context) -> Heads:
    """The result's heads, given that the queries, keys and values fit together."""
    context.equal(q[3], k[3])
    context.equal_shapes(k[:3], v[:3])
    context.divisible(q[1], k[1])
    return context.equal(q[0], k[0]), q[1], q[2], v[3]


def _after_past(new: Heads, past: ShapeResult | None, context: Context) -> Heads:
    if not past:
        return new
    batch, heads, length, size = new
    earlier = dims_of(past, 4)[2]
    require_shape(context, past, batch, heads, earlier, size)
    return batch, heads, earlier + length, size


@rule("Attention")
def attention(
    query: ShapeResult,
    key: ShapeResult,
    value: ShapeResult,
    mask: ShapeResult | None = None,
    past_key: ShapeResult | None = None,
    past_value: ShapeResult | None = None,
    lengths: ShapeResult | None = None,
    *,
    kv_num_heads: int | None,
    q_num_heads: int | None,
    context: Context,
) -> tuple[ShapeResult, ...]:
    k = _after_past(_split_heads(key, kv_num_heads, context), past_key, context)
    v = _after_past(_split_heads(value, kv_num_heads, context), past_value, context)
    batch, heads, length, size = y = _attended(_split_heads(query, q_num_heads, context), k, v, context)
    require_shape(context, lengths, batch)
    if mask and mask.shape:  # The last axis may be shorter than the keys.
        context.broadcast_to(mask.shape[:-1], y[:3])
    merged = (batch, length, heads * size) if query.rank == 3 else y
    return query.like(merged), key.like(k), value.like(v), query.like((*y[:3], k[2]))


@rule("FlexAttention", domain=PREVIEW)
def flex_attention(q: ShapeResult, k: ShapeResult, v: ShapeResult, *, context: Context) -> ShapeResult:
    return q.like(_attended(dims_of(q, 4), dims_of(k, 4), dims_of(v, 4), context))


@rule("LinearAttention")
def linear_attention(
    query: ShapeResult,
    key: ShapeResult,
    value: ShapeResult,
    past: ShapeResult | None = None,
    *gates: ShapeResult | None,
    kv_num_heads: int,
    q_num_heads: int,
    v_num_heads: int = 0,
    context: Context,
) -> tuple[ShapeResult, ...]:
    batch, length = context.equal_shapes(*(dims_of(x, 3)[:2] for x in (query, key, value, *gates) if x))
    heads = v_num_heads or kv_num_heads
    key_size = context.equal(_split_heads(query, q_num_heads, context)[3], _split_heads(key, kv_num_heads, context)[3])
    state = heads, key_size, _split_heads(value, heads, context)[3]
    require_shape(context, past, batch, *state)
    y, like = query.like((batch, length, (v_num_heads or q_num_heads) * state[2])), (past or query).like
    return y, like((batch, *state)), like((batch, length, *state))


@rule("RotaryEmbedding")
def rotary_embedding(x: ShapeResult, *_: Any, num_heads: int | None, context: Context) -> ShapeResult:
    _split_heads(x, num_heads, context)
    return x
