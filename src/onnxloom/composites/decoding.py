"""GroupQueryAttention and RotaryEmbedding, as onnxruntime's model builder writes them into decoders."""

import numpy as np

from onnxloom.composites.attention import merge_heads, split_heads
from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.values import UnknownShapeError, Var, arange, at_most, concat, where
from onnxloom.graph.model import MICROSOFT


def _rotated(heads: Var, positions: Var, cos: Var, sin: Var, interleaved: int, size: int | None = None) -> Var:
    """`positions` has one for each token, or only the first of them all. `size` is that of the part that turns."""
    if positions.rank < 2:
        positions = positions.reshape(1, 1) + arange(heads.size(2))
    return heads.op("RotaryEmbedding", cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=size)


@composite("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Var, positions: Var, cos: Var, sin: Var, *, interleaved: int, num_heads: int, rotary_embedding_dim: int
) -> Var:
    if x.rank != 3:
        return _rotated(x, positions, cos, sin, interleaved, rotary_embedding_dim)
    if rotary_embedding_dim:
        heads = split_heads(x, num_heads)
    else:
        heads = x.reshape(0, 0, x.sizes([2]) / (size := cos.sizes([1]) * 2), size).swap(1, 2)
    return merge_heads(_rotated(heads, positions, cos, sin, interleaved, rotary_embedding_dim))


def _updated(past: Var | None, new: Var, starts: Var, total: Var) -> Var:
    """A cache of at least `total` tokens. Each sequence has its past tokens, from its start the new ones, then zeros.

    It is made of choices between elements, which native code fuses into one pass over the cache.
    """
    count, tokens = new.size(2), new.swap(1, 2)

    def filled(places: Var, old: Var | None) -> Var:
        numbers = places - starts.unsqueeze(1)
        fresh = tokens.op("GatherND", numbers.op("Clip", 0, count - 1).unsqueeze(2), batch_dims=1).swap(1, 2)
        numbers = numbers.unsqueeze(1, 3)
        return where(numbers < 0, old or 0, where(numbers < count, fresh, 0))

    if past is None:
        return filled(arange(total), None)
    return concat([filled(arange(past.size(2)), past), filled(past.size(2).op("Range", total, 1), None)], 2)


@composite("GroupQueryAttention", domain=MICROSOFT)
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
    *_unsupported: None,
    causal: int,
    do_rotary: int,
    kv_num_heads: int,
    local_window_size: int,
    num_heads: int,
    rotary_interleaved: int,
    scale: float,
    softcap: float,
) -> Outputs:
    if query.rank != 3 or (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise ValueError("it needs a query of rank 3, and keys and values together, both the new and the past ones")
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise ValueError("a local_window_size must be positive, and needs causal attention")
    if key and value:
        q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split_heads(query, sum(counts)).multi_op("Split", 3, counts, axis=1)
    total, ends = total_length.cast(np.int64).reshape(), last_places.cast(np.int64).reshape(q.sizes([0])) + 1
    # Only a first prompt is longer than its sequence, by the padding on its right.
    latest = (total - k.size(2)).op("Min", past_key.size(2) if past_key else 0)
    starts = at_most((ends - k.size(2)).op("Max", 0), latest)
    if do_rotary:
        if not cos or not sin:
            raise ValueError("do_rotary needs a cos_cache and a sin_cache")
        if not isinstance(half := cos.shape[-1], int):
            raise UnknownShapeError("the width of its cos_cache is unknown; declare it in the model")
        counting = arange(q.size(2))
        if positions:  # A first prompt counts up from the very first of them.
            positions = where(total.equals(q.size(2)), positions.reshape(-1).take(0) + counting, positions)
        positions = positions or starts.unsqueeze(1) + counting
        q, k = (_rotated(x, positions, cos, sin, rotary_interleaved, 2 * half) for x in (q, k))
    k, v = _updated(past_key, k, starts, total), _updated(past_value, v, starts, total)
    settings = {"is_causal": causal, "scale": scale or None, "softcap": softcap}
    window = local_window_size - 1 if local_window_size > 0 else None
    lengths = ends.op("Max", q.size(2)) if causal else ends
    y = q.op("Attention", k, v, attention_bias, None, None, lengths, left_window_size=window, **settings)
    return merge_heads(y), k, v
