"""GroupQueryAttention, as onnxruntime's model builder writes it into decoders."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxloom.composites.attention import attention, merge_heads, split_heads
from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.rotary import rotated
from onnxloom.composites.values import Var, arange, at_most, check_shape, concat, fixed_size, where
from onnxloom.graph.model import MICROSOFT, PRIVATE, Node


def _rows(x: Var, places: Var) -> Var:
    """Each sequence's own `places` along the third axis of `x`. One outside it gives the nearest."""
    inside = places.op("Clip", 0, x.size(2) - 1)
    return x.swap(1, 2).op("GatherND", inside.unsqueeze(2), batch_dims=1).swap(1, 2)


def _updated(past: Var | None, new: Var, starts: Var, total: Var) -> Var:
    """A cache of at least `total` tokens. Each sequence has its past tokens, from its start the new ones, then zeros.

    It is made of choices between elements, which native code fuses into one pass over the cache.
    """
    # A step may bring no token. It then keeps all the past, and the choices still need a token to read.
    count, tokens = new.size(2), new.pad([0, 1], [2])
    starts = where(count.equals(0), past.size(2), starts) if past else starts

    def filled(places: Var, old: Var | None) -> Var:
        numbers = places - starts.unsqueeze(1)
        fresh, numbers = _rows(tokens, numbers), numbers.unsqueeze(1, 3)
        return where(numbers < 0, old or 0, where(numbers < count, fresh, 0))

    if past is None:
        return filled(arange(total), None)
    return concat([filled(arange(past.size(2)), past), filled(past.size(2).op("Range", total, 1), None)], 2)


def _written(pasts: Sequence[Var], news: Sequence[Var], starts: Var, may_be_empty: bool) -> Iterator[Var]:
    """Each past with each sequence's new tokens from its start. It is a scatter, which native code can do in place.

    The shorter sequences get zeros up to the end of the longest, as in a present that is made anew.
    """
    count, room = news[0].size(2), pasts[0].size(2)
    latest = starts.reduce("ReduceMax").op("Max", 0)
    widest = (latest + count - starts.reduce("ReduceMin").op("Min", latest)) * count.op("Min", 1)
    # A sequence that needs fewer places writes its last one again.
    numbers = arange(widest).op("Min", (latest + (count - 1) - starts).unsqueeze(1))
    heads = news[0].sizes([0, 1])
    lines = arange(news[0].size(0) * news[0].size(1)).op("Reshape", heads.tape.vector(heads, 1), allowzero=1)
    places = (lines * room + (numbers + starts.unsqueeze(1)).unsqueeze(1)).unsqueeze(3)
    is_new = (numbers < count).unsqueeze(1, 3)
    for past, new in zip(pasts, news, strict=True):
        updates = where(is_new, _rows(new.pad([0, 1], [2]) if may_be_empty else new, numbers), 0).cast_like(past)
        rows = past.op("Reshape", heads.tape.vector(lines.count().unsqueeze(0) * room, new.sizes([3])), allowzero=1)
        yield rows.op("ScatterND", places, updates).op("Reshape", past.sizes(), allowzero=1).shaped_as(past)


def _evicted(length: Var, capacity: Var, window: int) -> Var:
    """How many of `length` tokens have left a sliding cache. When it is full, all leave that the next cannot see."""
    stride = at_most(capacity - window, capacity) + 1
    return ((length - capacity).op("Max", 0) + stride - 1) / stride * stride


def _slid(staged: Var, shifts: Var, past: Var) -> Var:
    """`staged` without each sequence's first `shifts` tokens, in a cache as large as `past`."""
    places = arange(past.size(2)) + shifts.unsqueeze(1)
    return where((places < staged.size(2)).unsqueeze(1, 3), _rows(staged, places), 0).shaped_as(past)


def _resident_columns(bias: Var, first: Var, count: Var) -> Var:
    """`count` columns of a bias, from each sequence's `first`."""
    each = bias.op("Expand", bias.tape.vector(first.sizes(), 1, 1, 1))
    return _rows(each.swap(), arange(count) + first.unsqueeze(1)).swap()


def query_key_value(query: Var, key: Var | None, value: Var | None, heads: int, key_heads: int) -> list[Var]:
    """Each split into heads. With no key and value, `query` holds all three."""
    if query.rank != 3 or (key is None) != (value is None):
        raise ValueError("it needs a query of rank 3, and a key and a value together or neither")
    if min(heads, key_heads) < 1 or heads % key_heads:
        raise ValueError(f"num_heads, {heads}, must be a positive multiple of kv_num_heads, {key_heads}")
    if key and value:
        return [split_heads(query, heads), split_heads(key, key_heads), split_heads(value, key_heads)]
    counts = [heads, key_heads, key_heads]
    return split_heads(query, sum(counts)).multi_op("Split", 3, counts, axis=1)


@composite("GroupQueryAttention", domain=MICROSOFT)
@composite("GroupQueryAttention", domain=PRIVATE)
def group_query_attention(
    query: Var,
    key: Var | None,
    value: Var | None,
    past_key: Var | None,
    past_value: Var | None,
    last_places: Var,
    total_length: Var,
    cos: Var | None = None,
    sin: Var | None = None,
    positions: Var | None = None,
    attention_bias: Var | None = None,
    head_sink: Var | None = None,
    dropped: Var | None = None,
    *_unsupported: None,
    causal: int,
    do_rotary: int,
    kv_num_heads: int,
    local_window_size: int,
    num_heads: int,
    rotary_interleaved: int,
    scale: float,
    sliding_window_cache: int,
    smooth_softmax: int,
    softcap: float,
    node: Node,
    is_body: bool = False,
) -> Outputs:
    """The private operator's past has room for the new tokens, and its present differs from that in them alone.

    Its sliding cache lacks each sequence's first `dropped` tokens, and evicts none.
    """
    is_in_place = node.domain == PRIVATE
    if (past_key is None) != (past_value is None):
        raise ValueError("it needs both a past_key and a past_value, or neither")
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise ValueError("a local_window_size must be positive, and needs causal attention")
    check_shape(head_sink, "head_sink", num_heads)
    q, k, v = query_key_value(query, key, value, num_heads, kv_num_heads)
    total, ends = total_length.cast(np.int64).reshape(), last_places.cast(np.int64).reshape(q.sizes([0])) + 1
    # Only a first prompt is longer than its sequence, by the padding on its right.
    starts, latest = (ends - k.size(2)).op("Max", 0), total - k.size(2)
    if is_in_place and past_key and not sliding_window_cache:
        latest = latest.op("Min", past_key.size(2) - k.size(2))
    elif not sliding_window_cache:
        latest = latest.op("Min", past_key.size(2) if past_key else 0)
    starts = at_most(starts, latest)
    # A layer that shares another's cache has no new keys: those of its queries are in the past already.
    may_be_empty = past_key is not None and k.shape[2] != q.shape[2]
    if do_rotary:
        if not cos or not sin:
            raise ValueError("do_rotary needs a cos_cache and a sin_cache")
        counting, size = arange(q.size(2)), 2 * fixed_size(cos, -1, "cos_cache")
        if positions:  # A first prompt counts up from the very first of them.
            positions = where(total.equals(q.size(2)), positions.reshape(-1).take(0) + counting, positions)
        else:
            positions = ((ends - q.size(2)).op("Max", 0) if may_be_empty else starts).unsqueeze(1) + counting
        q = rotated(q, positions, cos, sin, rotary_interleaved, size)
        positions = positions.op("Slice", [0], k.sizes([2]), [1]) if may_be_empty else positions
        k = rotated(k, positions, cos, sin, rotary_interleaved, size)
    if sliding_window_cache and (not past_key or local_window_size < 0 or k.shape[2] == 0):
        raise ValueError("a sliding_window_cache needs a local_window_size, a past, and new keys and values")
    if dropped and past_key:
        dropped = dropped.reshape(q.sizes([0]))
        starts, ends = at_most(starts - dropped, past_key.size(2) - k.size(2)), ends - dropped
        attention_bias = attention_bias and _resident_columns(attention_bias, dropped, past_key.size(2))
    elif sliding_window_cache and past_key:
        if isinstance(room := past_key.shape[2], int) and room < local_window_size:
            raise ValueError(f"its cache of {room} tokens is smaller than its local_window_size, {local_window_size}")
        before, after = (_evicted(length, past_key.size(2), local_window_size) for length in (starts, ends))
        # The queries may need keys that this step evicts, so they read a cache with room for the whole step.
        starts, ends, total = starts - before, ends - before, past_key.size(2) + k.size(2)
        attention_bias = attention_bias and _resident_columns(attention_bias, before, total)
    if past_key and past_value and k.shape[2] == 0:
        k, v, ends = past_key, past_value, starts
    elif past_key and past_value and is_in_place:
        k, v = _written((past_key, past_value), (k, v), starts, may_be_empty)
    else:
        k, v = (_updated(past, new, starts, total) for past, new in ((past_key, k), (past_value, v)))
    y, *_ = attention(
        q,
        k,
        v,
        attention_bias,
        lengths=ends.op("Max", q.size(2)) if causal else ends,
        is_causal=causal,
        scale=scale or None,
        softcap=softcap,
        left_window_size=local_window_size - 1 if local_window_size > 0 else -1,
        sinks=head_sink or (q.like(0).unsqueeze(0) if smooth_softmax == 1 else None),
        is_body=is_body,
    )
    assert y
    if sliding_window_cache and past_key and past_value and not is_in_place:
        k, v = _slid(k, after - before, past_key), _slid(v, after - before, past_value)
    return merge_heads(y), k, v
