"""The standard Attention and RotaryEmbedding. Attention's own function body gives NaN for a query that sees no key."""

import math
from functools import reduce

import numpy as np

from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.values import Var, arange, concat, where
from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.model import PRIVATE


def split_heads(x: Var, heads: int | None) -> Var:
    """`x` as (batch, heads, sequence, head size), from that or from (batch, sequence, hidden)."""
    if x.rank == 4:
        return x
    if x.rank != 3 or not heads or heads < 0:
        raise ValueError("an input must have rank 4, or rank 3 and a number of heads")
    return x.reshape(0, 0, heads, x.sizes([2]) / heads).swap(1, 2)


def merge_heads(x: Var) -> Var:
    """(batch, sequence, hidden), from one or two axes of heads after the batch."""
    heads, last = range(1, x.rank - 2), x.rank - 1
    hidden = reduce(Var.__mul__, (x.sizes([axis]) for axis in (*heads, last)))
    return x.transpose(0, last - 1, *heads, last).reshape(0, 0, hidden)


class _Groups:
    """Gives the query heads that share a key head an axis of their own, along which a product broadcasts that head."""

    def __init__(self, q: Var, k: Var) -> None:
        self._q, self._count = q, None if q.shape[1] == k.shape[1] else k.sizes([1])

    def split(self, x: Var) -> Var:
        """`x` has the heads of the queries or of the keys, or broadcasts to them."""
        if self._count is None or x.rank < 3:
            return x
        x = x.unsqueeze(0) if x.rank == 3 else x
        if x.shape[1] == 1:
            return x.unsqueeze(2)
        count = self._count if x is self._q else self._count.op("Min", x.sizes([1]))
        return x.unsqueeze(2).reshape(0, count, x.sizes([1]) / count, 0, 0)

    def shared(self, x: Var) -> Var:
        return x if self._count is None else x.unsqueeze(2)

    def join(self, x: Var) -> Var:
        return x if self._count is None else x.reshape(0, self._q.sizes([1]), 1, 0, 0).op("Squeeze", [2])


@composite("Attention")
def attention(
    query: Var,
    key: Var,
    value: Var,
    mask: Var | None = None,
    past_key: Var | None = None,
    past_value: Var | None = None,
    lengths: Var | None = None,
    *,
    is_causal: int,
    scale: float | None,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    sinks: Var | None = None,
    is_body: bool = False,
    n_outputs: int = 1,
) -> Outputs:
    """`sinks` is for other composites: each head's score for one more key, which has no value."""
    if (past_key is None) != (past_value is None) or not 0 <= qk_matmul_output_mode <= 3:
        raise ValueError("it needs both past states or neither, and a qk_matmul_output_mode from 0 to 3")
    q, k, v = split_heads(query, q_num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if past_key and past_value:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    groups = _Groups(q, k)
    wide = groups.split(q).widened()
    scaled = wide / q.size(3).cast_like(wide).op("Sqrt") if scale is None else wide * scale
    keys, values, bias = k, v, _mask_bias(mask, k, wide) if mask else None
    if is_body and lengths and n_outputs < 4:
        keys, values, bias = _without_spare_room(k, v, bias, lengths)
    raw = scaled @ groups.shared(keys).widened().swap()
    capped = _capped(raw, softcap)
    bias = bias and groups.split(bias)
    ends = groups.split(lengths.unsqueeze(1, 2, 3)) if lengths else None
    offset = past_key.size(2) if past_key else ends - q.size(2) if ends else q.tape.constant(0, np.int64)
    window = {"left": left_window_size, "right": 0 if is_causal else right_window_size}
    biased, blind = _masked(capped, offset, bias, ends, **window)
    values = groups.shared(values).cast_like(raw)
    sinks = sinks and groups.split(sinks.unsqueeze(0, 2, 3)).cast_like(raw)
    has_bounds = is_body and (ends or max(window.values()) >= 0)
    if has_bounds and (not softmax_precision or dtype_of(softmax_precision) == raw.dtype):
        weights, *bounds = capped.multi_op("MaskedSoftmax", 3, offset, bias, ends, sinks, domain=PRIVATE, **window)
        y = weights.op("MatMulWithin", values, *bounds, domain=PRIVATE)
    else:
        unguarded = _softmax(biased, blind, sinks, softmax_precision)
        weights = where(blind, 0, unguarded).shaped_as(raw) if blind else unguarded
        if has_bounds:
            y = weights.op("MatMulWithin", values, *_visible_range(raw, offset, ends, **window), domain=PRIVATE)
        else:
            y = unguarded @ values
            # As with weights of zero, an infinite value still gives NaN. Masking the weights would cost a pass.
            y = (y * where(blind, y.like(0), 1)).shaped_as(y) if blind else y
    y = y.cast_like(query)
    shown = groups.join((raw, capped, biased, weights)[qk_matmul_output_mode]).cast_like(query)
    return merge_heads(y) if query.rank == 3 else groups.join(y), k, v, shown


def _capped(scores: Var, softcap: float) -> Var:
    return (scores / softcap).op("Tanh") * softcap if softcap else scores


def _without_spare_room(k: Var, v: Var, bias: Var | None, lengths: Var) -> tuple[Var, Var, Var | None]:
    """No query sees a key past the longest sequence, so the work can follow the tokens that a cache holds."""
    keys = k.op("Prefix", lengths.reduce("ReduceMax").op("Max", 1).op("Min", k.size(2)), domain=PRIVATE, axis=2)

    def front(x: Var, axis: int) -> Var:
        if x.shape[axis] != k.shape[2]:
            # The whole of it must still be as long as the keys.
            x = x.reshape(x.sizes(range(axis)), k.sizes([2]), x.sizes(range(axis + 1, x.rank)))
        return x.op("Prefix", keys.size(2), domain=PRIVATE, axis=axis)

    return keys, front(v, 2), front(bias, bias.rank - 1) if bias and bias.rank else bias


def _mask_bias(mask: Var, k: Var, scores: Var) -> Var:
    bias = where(mask, scores.like(0), -math.inf) if mask.dtype == np.bool_ else mask.cast_like(scores)
    if not bias.rank or bias.shape[-1] == k.shape[2]:
        return bias
    # A mask that is too long stays so, and is refused.
    return bias.pad(bias.tape.vector(0, (k.sizes([2]) - bias.sizes([-1])).op("Max", 0)), [-1], -math.inf)


@composite("MaskedAttention", domain=PRIVATE)
def masked_attention(q: Var, k: Var, v: Var, mask: Var, *, scale: float, softcap: float, zero_nan: int) -> Var:
    """The nodes that exporters write. `k` is transposed."""
    weights = (_capped(q @ k * scale, softcap) + mask).op("Softmax")
    return (where(weights.op("IsNaN"), 0, weights) if zero_nan else weights).cast_like(v) @ v


@composite("MaskedSoftmax", domain=PRIVATE)
def masked_softmax(
    x: Var,
    offset: Var,
    bias: Var | None = None,
    ends: Var | None = None,
    sinks: Var | None = None,
    *,
    left: int,
    right: int,
) -> Outputs:
    """Over the keys that `_masked` leaves, and their `_visible_range`. Its lowering needs no square mask."""
    biased, blind = _masked(x, offset, bias, ends, left=left, right=right)
    weights = _softmax(biased, blind, sinks, None)
    weights = where(blind, 0, weights).shaped_as(x) if blind else weights
    return weights, *_visible_range(x, offset, ends, left=left, right=right)


def _visible_range(scores: Var, offset: Var, ends: Var | None, *, left: int, right: int) -> tuple[Var, Var]:
    """The first and the last key that each query's place lets it see, as int32s."""
    places, count = arange(scores.size(-2)).unsqueeze(1) + offset, scores.size(-1)
    first = (places - left).op("Clip", 0, count) if left >= 0 else places.like(0)
    last = (places + right).op("Min", count - 1) if right >= 0 else count - 1
    last = last.op("Min", ends - 1) if ends else last
    return first.cast(np.int32), last.op("Max", -1).cast(np.int32)


def _masked(
    scores: Var, offset: Var, bias: Var | None, ends: Var | None, *, left: int, right: int
) -> tuple[Var, Var | None]:
    """The scores with -inf for hidden keys, and whether each query sees none, if that can happen.

    A query stands `offset` places on among the keys. A negative `left` or `right` is no bound on how far it sees.
    """
    keys = arange(scores.size(-1))
    ahead = keys - arange(scores.size(-2)).unsqueeze(1) - offset
    masks = [ends and keys > ends - 1, left >= 0 and ahead < -left, right >= 0 and ahead > right]
    biased = (scores + bias).shaped_as(scores) if bias else scores
    # What the masks alone make of the scores. It is far smaller than they are.
    alone = bias or scores.like(0)
    for hidden in (mask for mask in masks if isinstance(mask, Var)):
        biased, alone = where(hidden, -math.inf, biased).shaped_as(scores), where(hidden, -math.inf, alone)
    if not (bias or ends or left >= 0):
        return biased, None
    return biased, alone.reduce("ReduceMax", [-1] if alone.rank else [], keep=True).equals(-math.inf)


def _softmax(biased: Var, blind: Var | None, sinks: Var | None, precision: int | None) -> Var:
    """A query that sees no key must not bring NaN into it."""
    logits = where(blind, 0, biased).shaped_as(biased) if blind else biased
    if sinks:
        column = sinks.op("Expand", sinks.tape.vector(logits.sizes(range(logits.rank - 1)), 1))
        logits = concat([logits, column], -1)
    weights = (logits.cast(dtype_of(precision)) if precision else logits).op("Softmax").cast_like(biased)
    return weights.op("Slice", [0], [-1], [-1]).shaped_as(biased) if sinks else weights


@composite("RotaryEmbedding")
def rotary_embedding(
    x: Var,
    cos: Var,
    sin: Var,
    positions: Var | None = None,
    *,
    interleaved: int,
    num_heads: int | None,
    rotary_embedding_dim: int,
) -> Var:
    heads = split_heads(x, num_heads).widened()
    half = heads.like([rotary_embedding_dim // 2]) if rotary_embedding_dim else heads.sizes([3]) / 2
    angles = [table.op("Gather", positions) if positions else table for table in (cos, sin)]
    if rotary_embedding_dim % 2 or any(table.rank != 3 for table in angles):
        raise ValueError("the caches do not hold one angle for each token and each pair of features")
    cos, sin = (table.widened().reshape(0, 0, half).unsqueeze(1) for table in angles)
    turned = heads.op("Slice", [0], half * 2, [3]) if rotary_embedding_dim else heads
    pairs, axis = (turned.reshape(0, 0, 0, half, 2), 4) if interleaved else (turned.reshape(0, 0, 0, 2, half), 3)
    real, imaginary = pairs.take(0, axis), pairs.take(1, axis)
    parts = [cos * real - sin * imaginary, sin * real + cos * imaginary]
    if interleaved:
        parts = [concat((part.unsqueeze(4) for part in parts), 4).reshape(0, 0, 0, half * 2)]
    if rotary_embedding_dim and rotary_embedding_dim != heads.shape[3]:
        parts.append(heads.op("Slice", half * 2, heads.sizes([3]), [3]))
    y = concat(parts, 3).shaped_as(heads).cast_like(x)
    return merge_heads(y) if x.rank == 3 else y
