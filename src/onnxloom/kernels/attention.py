"""Scaled dot-product attention, linear attention and rotary position embeddings."""

import math
from collections.abc import Callable

import numpy as np

from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.model import PRIVATE
from onnxloom.kernels.bodies import Body
from onnxloom.kernels.operands import check_broadcasts_to, chosen
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.softmax import softmax
from onnxloom.kernels.widening import widen, widened
from onnxloom.values import DType, Tensor

PREVIEW = "ai.onnx.preview"
# Whether each rule takes a decay, and a beta.
_UPDATE_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


def _split_heads(x: Tensor, heads: int | None) -> Tensor:
    """`x` as (batch, heads, sequence, head size), from that or from (batch, sequence, hidden)."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads is None or heads < 1 or x.shape[2] % heads:
        raise ValueError(
            f"a tensor of shape {list(x.shape)} does not split into {heads or 'an unstated number of'} heads"
        )
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """A product for each head of `a`. Neighbouring heads share a head of `b`, which is not copied."""
    (batch, heads, rows, columns), shared = a.shape, b.shape[1]
    if not shared or heads % shared:
        raise ValueError(f"{heads} query heads do not divide among {shared} key and value heads")
    return (a.reshape(batch, shared, heads // shared * rows, columns) @ b).reshape(batch, heads, rows, b.shape[3])


def _scores(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    if (
        not q.ndim == k.ndim == v.ndim == 4
        or (len(q), q.shape[3]) != (len(k), k.shape[3])
        or k.shape[:3] != v.shape[:3]
    ):
        raise ValueError("the queries, keys and values disagree in their batch, heads, length or head size")
    scale = 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale
    return _grouped_product(widen(q) * scale, widen(k).swapaxes(2, 3))


def _precision(code: int | None, scores: Tensor) -> DType:
    return scores.dtype if code is None else dtype_of(code)


@kernel("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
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
    n_outputs: int,
) -> tuple[Tensor, ...]:
    q, k, v = _split_heads(query, q_num_heads), _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    if (past_key is None) != (past_value is None) or not 0 <= qk_matmul_output_mode <= 3:
        raise ValueError("it needs both past states or neither, and a qk_matmul_output_mode from 0 to 3")
    if past_key is not None and past_value is not None:
        k, v = np.concatenate([past_key, k], axis=2), np.concatenate([past_value, v], axis=2)
    raw = _scores(q, k, v, scale)
    capped = softcap * np.tanh(raw / softcap) if softcap else raw
    bias = None if mask is None else _mask_bias(mask, capped)
    biased = capped if bias is None else capped + bias
    # The masks alone tell whether a query sees no key, whatever its scores are.
    is_masked = None if bias is None else bias == -np.inf
    past = None if past_key is None else past_key.shape[2]
    visible = _visible(raw.shape, past, lengths, left_window_size, 0 if is_causal else right_window_size)
    if visible is not None:
        visible = np.asarray(visible, like=biased)
        biased = np.where(visible, biased, -np.inf)
        is_masked = ~visible if is_masked is None else is_masked | ~visible
    weights = softmax(biased.astype(_precision(softmax_precision, raw), copy=False), axis=-1)
    if is_masked is not None:
        weights = np.where(is_masked.all(-1, keepdims=True) if is_masked.ndim else is_masked, 0, widen(weights))
    y = _weighted_values(weights.astype(raw.dtype, copy=False), widen(v), visible).astype(query.dtype, copy=False)
    results = _merge_heads(y) if query.ndim == 3 else y, k, v
    shown = (raw, capped, biased, weights)[qk_matmul_output_mode]
    return results if n_outputs < 4 else (*results, shown.astype(query.dtype, copy=False))


def _weighted_values(weights: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    if visible is None or np.isfinite(v).all():
        return _grouped_product(weights, v)
    return _product_of_visible(weights, v, visible, _grouped_product)


@kernel("MatMulWithin", domain=PRIVATE)
def matmul_within(a: Tensor, b: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Each row of `a` has terms only from its `first` to its `last`. Its other elements must be 0."""
    y = a @ b
    if not np.isnan(y).any():
        return y
    places = np.arange(a.shape[-1], like=a)
    return _product_of_visible(a, b, (places >= first) & (places <= last), np.matmul)


def _product_of_visible(
    weights: Tensor, v: Tensor, visible: Tensor, product: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """A weight of 0 would not hide a value that is not finite, so those are counted apart. No weight is negative."""

    def reaches(keys: Tensor, values: Tensor) -> Tensor:
        return product(np.broadcast_to(keys, weights.shape).astype(v.dtype), values.astype(v.dtype)) > 0

    y = product(weights, np.where(np.isfinite(v), v, 0))
    for infinity in (np.inf, -np.inf):
        y = np.where(reaches(weights > 0, v == infinity), y + infinity, y)
    return np.where(reaches(visible, np.isnan(v)) | reaches(visible & (weights == 0), np.isinf(v)), np.nan, y)


def _mask_bias(mask: Tensor, scores: Tensor) -> Tensor:
    bias = (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask).astype(scores.dtype, copy=False)
    if bias.ndim and (missing := scores.shape[3] - bias.shape[-1]) > 0:
        bias = np.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(0, missing)], constant_values=-np.inf)
    check_broadcasts_to(bias, scores.shape, "mask")
    return bias


def _visible(shape: tuple[int, ...], past: int | None, lengths: Tensor | None, left: int, right: int) -> Tensor | None:
    """Which keys each query may see, or None for all. A negative `left` or `right` is no bound."""
    if lengths is None and left < 0 and right < 0:
        return None
    batch, _, queries, total = shape
    if lengths is not None and lengths.shape != (batch,):
        raise ValueError(f"nonpad_kv_seqlen must have shape [{batch}]")
    ends = total if lengths is None else lengths.reshape(batch, 1, 1, 1)
    offset = past if past is not None else 0 if lengths is None else ends - queries
    keys = np.arange(total)
    ahead = keys - np.arange(queries)[:, None] - offset
    return (keys < ends) & ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


@kernel("FlexAttention", domain=PREVIEW)
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None,
    softmax_precision: int | None,
    score_mod: Body | None = None,
    prob_mod: Body | None = None,
) -> Tensor:
    scores = _scores(q, k, v, scale)
    modified = _modified(scores.astype(_precision(softmax_precision, scores), copy=False), score_mod)
    weights = _modified(softmax(modified, axis=-1), prob_mod)
    return _grouped_product(weights.astype(scores.dtype, copy=False), widen(v)).astype(q.dtype, copy=False)


def _modified(x: Tensor, modifier: Body | None) -> Tensor:
    results = [x] if modifier is None else modifier(x)
    if len(results) != 1 or np.shape(results[0]) != x.shape:
        raise ValueError("a modifier must give one tensor, of the shape that it takes")
    return results[0]


@kernel("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float,
    update_rule: str,
    v_num_heads: int = 0,
    n_outputs: int,
) -> tuple[Tensor, ...]:
    if (decay is not None, beta is not None) != chosen(_UPDATE_RULES, update_rule, "update rule"):
        raise ValueError("the gated rules alone take a decay, and the delta rules alone a beta")
    if any(x is not None and (x.ndim != 3 or x.shape[:2] != query.shape[:2]) for x in (query, key, value, decay, beta)):
        raise ValueError("the sequences must have rank 3, and one batch and length")
    heads = v_num_heads or kv_num_heads
    q, k = _split_heads(widen(query), q_num_heads), _split_heads(widen(key), kv_num_heads)
    v = _split_heads(widen(value), heads)
    if q.shape[3] != k.shape[3] or heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise ValueError("the queries, keys and values disagree in their heads or head size")
    if v_num_heads:
        q, k = (np.repeat(x, heads // kv_num_heads, axis=1) for x in (q, k))
    shape = (len(q), heads, k.shape[3], v.shape[3])
    if past is not None and past.shape != shape:
        raise ValueError(f"the state must have shape {list(shape)}")
    state = np.zeros_like(v, shape=shape) if past is None else widen(past).copy()
    state_dtype, length = (query if past is None else past).dtype, q.shape[2]
    retention = None if decay is None else np.exp(_split_heads(widen(decay), heads))
    rates = None if beta is None else widen(beta).swapaxes(1, 2)[..., None]
    y = np.empty_like(v, shape=(*q.shape[:3], v.shape[3]))
    states = np.empty_like(v, state_dtype, shape=(len(q), length if n_outputs > 2 else 0, *shape[1:]))
    for t in range(length):
        now = np.s_[:, :, t : t + 1]
        if retention is not None:
            state *= retention[now].swapaxes(2, 3)
        state += k[now].swapaxes(2, 3) * (v[now] if rates is None else rates[now] * (v[now] - k[now] @ state))
        y[now] = _grouped_product(q[now], state)
        if n_outputs > 2:
            states[:, t] = state
    y *= scale or 1 / math.sqrt(max(k.shape[3], 1))
    return _merge_heads(y).astype(query.dtype, copy=False), state.astype(state_dtype, copy=False), states


@kernel("RotaryEmbedding")
@widened
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int,
    num_heads: int | None,
    rotary_embedding_dim: int,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    rotated = rotary_embedding_dim or heads.shape[3]
    half = rotated // 2
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    if rotated % 2 or rotated > heads.shape[3] or cos.shape != sin.shape or cos.shape[2:] != (half,):
        raise ValueError(f"the caches do not hold one angle for each token and each pair of {rotated} features")
    cos, sin = cos[:, None], sin[:, None]
    real, imaginary = (
        (slice(0, rotated, 2), slice(1, rotated, 2)) if interleaved else (slice(half), slice(half, rotated))
    )
    y = heads.copy(order="K")
    y[..., real] = cos * heads[..., real] - sin * heads[..., imaginary]
    y[..., imaginary] = sin * heads[..., real] + cos * heads[..., imaginary]
    return _merge_heads(y) if x.ndim == 3 else y
