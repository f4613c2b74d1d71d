"""The layers that hybrid decoders have in place of attention, and their gates."""

import math

from onnxloom.composites.registry import Outputs, composite, widened
from onnxloom.composites.values import Var, check_shape, concat, differs, fixed_size
from onnxloom.graph.model import MICROSOFT, PRIVATE

# Whether each takes a decay, and a beta.
_UPDATE_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}
# Native code keeps a strip of the state on the stack, with a vector for each feature of a key.
_LARGEST_NATIVE_KEY = 512


def _silu(x: Var) -> Var:
    return x * x.op("Sigmoid")


@composite("CausalConvWithState", domain=MICROSOFT)
def causal_conv_with_state(
    x: Var,
    w: Var,
    bias: Var | None = None,
    past: Var | None = None,
    *,
    activation: str,
    channels_last: int,
    dilation: int,
) -> Outputs:
    if activation not in ("none", "silu", "swish"):
        raise ValueError(f"{activation!r} is not one of its activations")
    if dilation < 1 or x.rank < 3 or (x.rank > 3 and not channels_last):
        raise ValueError("it needs a positive dilation, and an input of rank 3, or more with channels_last")
    time = 1 if channels_last else 2
    channel_shape = x.shape[2:] if channels_last else x.shape[1:2]
    check_shape(w, "weight", math.prod(channel_shape), 1, None)
    check_shape(bias, "bias", w.shape[0])
    taps = fixed_size(w, 2, "weight")
    if taps < 1:
        raise ValueError("its kernel is empty")
    reach = (taps - 1) * dilation
    check_shape(past, "past_state", *x.shape[:time], reach, *x.shape[time + 1 :])
    channels = w.sizes([0])

    def flat(sequence: Var) -> Var:
        """Token after token, so that native code has its vectors along the channels: a decoder's tokens are few."""
        return sequence.swap(1, time).op("Flatten", axis=1)

    earlier = flat(past) if past else x.like(0).op("Expand", x.tape.vector(x.sizes([0]), channels * reach))
    history = concat([earlier, flat(x)], 1)

    def tokens(start: Var, count: Var) -> Var:
        piece = history.op("Slice", start * channels, (start + count) * channels, [1])
        return piece.op("Reshape", concat([x.sizes([0]), count, channels]), allowzero=1)

    def laid_out(sequence: Var) -> Var:
        if not channels_last:
            return sequence.swap()
        return sequence.op("Reshape", concat([sequence.sizes([0, 1]), x.sizes(range(2, x.rank))]), allowzero=1)

    def term(tap: int) -> Var:
        return tokens(x.like([tap * dilation]), x.sizes([time])).widened() * w.take(tap, 2).reshape(-1).widened()

    y = sum(map(term, range(1, taps)), term(0)) + (bias.widened() if bias else 0)
    y = y if activation == "none" else _silu(y)
    return laid_out(y).cast_like(x).shaped_as(x), laid_out(tokens(x.sizes([time]), x.like([reach])))


def _heads(x: Var, count: int, name: str) -> Var:
    """(batch, sequence, heads, head size)."""
    if isinstance(width := x.shape[2], int) and width % count:
        raise ValueError(f"its {name}, of width {width}, does not divide into {count} heads")
    return x.widened().reshape(0, 0, count, x.sizes([2]) / count)


def _repeated(heads: Var, count: int) -> Var:
    """With each head several times in a row, so that there are `count`."""
    own = heads.shape[2]
    return heads if own == count else heads.op("Gather", [head * own // count for head in range(count)], axis=2)


@composite("LinearAttention", domain=MICROSOFT)
def linear_attention(
    query: Var,
    key: Var,
    value: Var,
    past: Var | None = None,
    decay: Var | None = None,
    beta: Var | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float,
    update_rule: str,
    is_body: bool = False,
) -> Outputs:
    """The state has `kv_num_heads`. There may be more heads of queries, and fewer of queries or keys."""
    if update_rule not in _UPDATE_RULES:
        raise ValueError(f"{update_rule!r} is not one of its update rules")
    is_gated, is_delta = _UPDATE_RULES[update_rule]
    if (is_gated and not decay) or (is_delta and not beta):
        raise ValueError("the gated rules need a decay, and the delta rules a beta")
    if min(q_num_heads, kv_num_heads) < 1 or max(q_num_heads, kv_num_heads) % min(q_num_heads, kv_num_heads):
        raise ValueError("one of q_num_heads and kv_num_heads must be a positive multiple of the other")
    check_shape(query, "query", None, None, None)
    for name, sequence in {"key": key, "value": value, "decay": decay, "beta": beta}.items():
        check_shape(sequence, name, *query.shape[:2], None)
    q, v = _heads(query, q_num_heads, "query"), _heads(value, kv_num_heads, "value")
    key_size, key_heads = q.shape[3], kv_num_heads
    if isinstance(key_size, int) and isinstance(key.shape[2], int):
        key_heads = key.shape[2] // max(key_size, 1)
        if not key_heads or key_heads * key_size != key.shape[2] or kv_num_heads % key_heads:
            raise ValueError(f"its key must have heads of size {key_size}, whose number divides kv_num_heads")
    k = _repeated(_heads(key, key_heads, "key"), kv_num_heads)
    members = max(q_num_heads // kv_num_heads, 1)
    q = _repeated(q, kv_num_heads * members).reshape(0, 0, kv_num_heads, members, q.sizes([3]))
    check_shape(past, "past_state", q.shape[0], kv_num_heads, key_size, v.shape[3])
    state = past.widened() if past else v.like(0).op("Expand", concat([k.sizes([0, 2, 3]), v.sizes([3])]))
    retention = _heads(decay, kv_num_heads, "decay").op("Exp") if decay and is_gated else None
    rates = beta.widened().unsqueeze(3) if beta and is_delta else None
    if retention and differs(retention.shape[3], 1) and differs(retention.shape[3], key_size):
        raise ValueError("its decay must have a number for each head, or for each feature of each head's key")
    if rates and differs(rates.shape[2], 1) and differs(rates.shape[2], kv_num_heads):
        raise ValueError("its beta must have one number, or one for each head")
    sizes = key_size, v.shape[3], retention.shape[3] if retention else 1
    if is_body and all(isinstance(size, int) and size > 0 for size in sizes) and key_size <= _LARGEST_NATIVE_KEY:
        y, state = q.multi_op("LinearRecurrence", 2, k, v, state, retention, rates, domain=PRIVATE)
    else:
        y, state = linear_recurrence(q, k, v, state, retention, rates)
    y = y * scale if scale else y / k.size(3).cast_like(y).op("Sqrt")
    return y.reshape(0, 0, v.sizes([3]) * (kv_num_heads * members)).cast_like(query), state.cast_like(past or query)


@composite("LinearRecurrence", domain=PRIVATE)
def linear_recurrence(
    q: Var, k: Var, v: Var, past: Var, retention: Var | None = None, rates: Var | None = None
) -> list[Var]:
    """Sequences start with the axes (batch, token, head). `q` has one more for the queries that share a head."""
    body = q.tape.subgraph()
    sequences = [x for x in (q, k, v, retention, rates) if x]
    before = body.input(past, past.shape)
    tokens = [body.input(x, (x.shape[0], *x.shape[2:])) for x in sequences]
    queries, key, value, *gates = tokens
    state = before * gates[0].unsqueeze(3) if retention else before
    change = value.unsqueeze(2)
    if rates:
        change = (change - key.unsqueeze(2) @ state) * gates[-1].unsqueeze(3)
    state = (state + key.unsqueeze(3) * change).shaped_as(before)
    present, y = past.multi_op(
        "Scan",
        2,
        *sequences,
        body=body.body([before, *tokens], [state, queries @ state]),
        num_scan_inputs=len(sequences),
        scan_input_axes=[1] * len(sequences),
        scan_output_axes=[1],
    )
    return [y, present.shaped_as(past)]


@composite("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(a: Var, shift: Var, decay_scale: Var, b: Var | None = None) -> Outputs:
    if not a.rank:
        raise ValueError("its input is a scalar")
    check_shape(shift, "dt_bias", a.shape[-1])
    check_shape(decay_scale, "decay_scale", a.shape[-1])
    check_shape(b, "b", *a.shape)
    wide = a.widened()
    decay = (wide + shift.cast_like(wide)).op("Softplus") * decay_scale.cast_like(wide)
    return decay.cast_like(a), b and b.widened().op("Sigmoid").cast_like(b)


@composite("GatedRMSNorm", domain=MICROSOFT)
@widened
def gated_rms_norm(x: Var, scale: Var, gate: Var, *, activation: str, epsilon: float) -> Var:
    if activation not in ("silu", "swish", "sigmoid"):
        raise ValueError(f"{activation!r} is not one of its activations")
    check_shape(gate, "gate", *x.shape)
    check_shape(scale, "scale", None)
    size = scale.shape[0]
    if not x.rank or size == 0 or (isinstance(size, int) and differs(x.shape[-1] % size, 0)):
        raise ValueError("the last axis of its input must be a multiple of the length of its scale")
    grouped = x.reshape(*[0] * (x.rank - 1), x.sizes([-1]) / scale.sizes(), scale.sizes())
    power = (grouped * grouped).reduce("ReduceMean", [-1], keep=True)
    gates = gate.reshape_like(grouped)
    opened = gates.op("Sigmoid") if activation == "sigmoid" else _silu(gates)
    return (grouped * (1 / (power + epsilon).op("Sqrt")) * scale * opened).reshape_like(x)


@composite("GatedAdd", domain=MICROSOFT)
def gated_add(x: Var, y: Var, gate: Var, *_unsupported: None) -> Var:
    check_shape(y, "Y", *x.shape)
    check_shape(gate, "gate", *x.shape[:-1], 1)
    return x + y * gate
