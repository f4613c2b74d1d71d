"""onnxruntime's Attention, QAttention and MultiHeadAttention, each as the standard Attention with a float mask."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.composites.attention import merge_heads, split_heads
from onnxloom.composites.integer_products import matmul_integer_to_float
from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.rotary import rotated_with_no_table
from onnxloom.composites.values import Var, arange, concat, fixed_size, where
from onnxloom.graph.model import MICROSOFT


def _visible_keys(mask: Var, q: Var, total: Var) -> Var:
    """With four axes. `mask` holds a flag for each key, or the sequences' ends and then perhaps their starts."""
    if mask.rank in (2, 3):
        return (mask > 0).unsqueeze(*range(1, 5 - mask.rank))
    if mask.rank != 1:
        raise ValueError(f"a mask of rank {mask.rank} is not supported")
    keys, (count,), batch = arange(total), mask.shape, q.shape[0]
    if count != batch and count == 2 * batch:
        ends, starts = mask.cast(np.int64).unsqueeze(1, 2, 3).split(2, 0)
        return (keys < ends).op("And", keys > starts - 1)
    if isinstance(count, int) and isinstance(batch, int) and count != batch:
        raise ValueError(f"a mask of {count} positions for {batch} sequences is not supported")
    return keys < mask.cast(np.int64).reshape(q.sizes([0]), 1, 1, 1)


def _later_keys(queries: Var, new_keys: Var, total: Var) -> Var:
    """Those that `unidirectional` hides. As in onnxruntime, the last query sees every key, however many are new."""
    places = arange(queries).unsqueeze(1)
    return (arange(total) > places + (total - new_keys)).op("And", places < queries - 1)


def _attend(
    inputs: Sequence[Var],
    mask: Var | None,
    bias: Var | None,
    past: Sequence[Var | None],
    *,
    mask_filter_value: float,
    num_heads: int,
    scale: float,
    unidirectional: int,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    with_scores: bool = False,
    **_other_attributes: Any,
) -> list[Var]:
    """The result, all the keys and values, and perhaps the scores. A masked key is made unlikely, never impossible."""
    q, k, v = (split_heads(x, num_heads) for x in inputs)
    total = k.size(2) + (past[0].size(2) if past[0] else 0)
    if do_rotary:
        head_size = fixed_size(q, 3, "heads")
        size = rotary_embedding_dim or head_size
        if size % 2 or not 0 < size <= head_size:
            raise ValueError(f"its rotary_embedding_dim must be even, and at most the head size, {head_size}")
        q, k = (rotated_with_no_table(x, total - k.size(2), size) for x in (q, k))
    if mask:
        penalty = where(_visible_keys(mask, q, total), q.like(0), mask_filter_value)
        # The standard operator would take a short last axis for padding, and not broadcast it.
        bias = penalty.op("Expand", total.unsqueeze(0)) + (bias or 0)
    is_causal = unidirectional and q.shape[2] == k.shape[2]
    if unidirectional and not is_causal:
        bias = where(_later_keys(q.size(2), k.size(2), total), q.like(-math.inf), bias or 0)
    settings = {"is_causal": int(is_causal), "scale": scale or None}
    y, *others = q.multi_op(
        "Attention", 4 if with_scores else 3, k, v, bias, *past, qk_matmul_output_mode=2, **settings
    )
    if with_scores and unidirectional:  # onnxruntime shows a later key as the lowest number.
        others[2] = others[2].widened().op("Max", float(np.finfo(np.float32).min)).cast_like(q)
    return [merge_heads(y), *others]


def _attend_to_itself(
    projected: Var, mask: Var | None, past: Var | None, bias: Var | None, widths: Sequence[int] = (), **settings: Any
) -> Outputs:
    if projected.rank != 3 or len(widths) not in (0, 3):
        raise ValueError("it needs an input of rank 3, and three qkv_hidden_sizes or none")
    parts = projected.multi_op("Split", 3, widths or projected.sizes([2]) / [3] * [1, 1, 1], axis=2)
    y, *present = _attend(parts, mask, bias, [past and past.take(number) for number in range(2)], **settings)
    # With values of another size than the keys, there is no state.
    return y, None if len(set(widths)) > 1 else concat(state.unsqueeze(0) for state in present)


@composite("Attention", domain=MICROSOFT)
def attention(
    x: Var,
    weights: Var,
    bias: Var | None = None,
    mask: Var | None = None,
    past: Var | None = None,
    attention_bias: Var | None = None,
    *_unsupported: None,
    qkv_hidden_sizes: Sequence[int] = (),
    **settings: Any,
) -> Outputs:
    return _attend_to_itself(x @ weights + (bias or 0), mask, past, attention_bias, qkv_hidden_sizes, **settings)


@composite("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Var,
    weights: Var,
    bias: Var,
    x_scale: Var,
    weight_scale: Var,
    mask: Var | None = None,
    x_zero: Var | None = None,
    weight_zero: Var | None = None,
    past: Var | None = None,
    **settings: Any,
) -> Outputs:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend_to_itself(projected, mask, past, None, **settings)


@composite("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Var,
    key: Var | None = None,
    value: Var | None = None,
    bias: Var | None = None,
    mask: Var | None = None,
    attention_bias: Var | None = None,
    past_key: Var | None = None,
    past_value: Var | None = None,
    *_unsupported: None,
    n_outputs: int,
    **settings: Any,
) -> Outputs:
    if query.rank != 3 or not key or not value:
        raise ValueError("a packed query or key is not supported, so it needs a query of rank 3, a key and a value")
    inputs = [query, key, value]
    if bias:
        starts = [query.sizes([2]) * number for number in range(3)]
        shares = (bias.op("Slice", start, end) for start, end in itertools.pairwise([*starts, bias.sizes()]))
        # Keys and values that are already split into heads come from a cache, and have their bias.
        inputs = [x + share if x.rank == 3 else x for x, share in zip(inputs, shares, strict=True)]
    return _attend(inputs, mask, attention_bias, [past_key, past_value], with_scores=n_outputs > 3, **settings)
