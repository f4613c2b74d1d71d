"""Attention, restated as products and a Softmax. Its schema's body would give NaN for a query that sees no key."""

import math

import numpy as np

from onnxloom.gradients.registry import Gradients, expansion
from onnxloom.gradients.values import Var, arange, concat, where
from onnxloom.graph.element_types import dtype_of


def _split_heads(x: Var, heads: int | None) -> Var:
    """`x` as (batch, heads, sequence, head size)."""
    if x.rank == 4:
        return x
    if not heads:
        raise ValueError("inputs of rank 3 need the numbers of heads")
    return x.reshape(0, 0, heads, x.sizes([2]) / heads).swap(1, 2)


def _for_each_query_head(x: Var, q: Var) -> Var:
    if x.shape[1] == q.shape[1]:
        return x
    return x.op("Gather", arange(q.size(1)) / (q.size(1) / x.size(1)), axis=1)


@expansion("Attention")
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
    kv_num_heads: int | None,
    q_num_heads: int | None,
    qk_matmul_output_mode: int,
    scale: float | None,
    softcap: float,
    softmax_precision: int | None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Gradients:
    q, k, v = _split_heads(query, q_num_heads), _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    if past_key and past_value:
        k, v = concat([past_key, k], 2), concat([past_value, v], 2)
    wide = q.widened()
    scaled = wide / q.size(3).cast_like(wide).op("Sqrt") if scale is None else wide * scale
    raw = scaled @ _for_each_query_head(k, q).widened().swap()
    biased = capped = (raw / softcap).op("Tanh") * softcap if softcap else raw
    if mask:
        biased = (biased + _mask_bias(mask, capped)).shaped_as(raw)
    for hidden in _hidden_keys(raw, past_key, lengths, left_window_size, 0 if is_causal else right_window_size):
        biased = where(hidden, -math.inf, biased).shaped_as(raw)
    # A query that sees no key gives zeros, and must not bring NaN into the Softmax.
    blind = None if biased is capped else biased.reduce("ReduceMax", [-1], keep=True).equals(-math.inf)
    logits = where(blind, 0, biased) if blind else biased
    weights = (logits.cast(dtype_of(softmax_precision)) if softmax_precision else logits).op("Softmax").cast_like(raw)
    weights = where(blind, 0, weights) if blind else weights
    y = (weights @ _for_each_query_head(v, q).cast_like(raw)).cast_like(query)
    if query.rank == 3:
        y = y.swap(1, 2).reshape(0, 0, y.sizes([1]) * y.sizes([3]))
    return y, k, v, (raw, capped, biased, weights)[qk_matmul_output_mode].cast_like(query)


def _mask_bias(mask: Var, scores: Var) -> Var:
    bias = where(mask, scores.like(0), -math.inf) if mask.dtype == np.bool_ else mask.cast_like(scores)
    if not bias.rank or bias.shape[-1] == scores.shape[-1]:
        return bias
    return bias.pad(bias.tape.vector(0, scores.sizes([-1]) - bias.sizes([-1])), [-1], -math.inf)


def _hidden_keys(scores: Var, past_key: Var | None, lengths: Var | None, left: int, right: int) -> list[Var]:
    """Masks of the keys that a query may not see. A negative `left` or `right` is no bound."""
    keys, ends = arange(scores.size(3)), lengths and lengths.unsqueeze(1, 2, 3)
    offset = past_key.size(2) if past_key else ends - scores.size(2) if ends else 0
    ahead = keys - arange(scores.size(2)).unsqueeze(1) - offset
    masks = [ends and keys > ends - 1, left >= 0 and ahead < -left, right >= 0 and ahead > right]
    return [mask for mask in masks if isinstance(mask, Var)]
