"""The layers that onnxruntime's model builder writes into hybrid decoders."""

import numpy as np
import pytest

from support.contrib import check_contrib, check_invalid
from support.native import normal


@pytest.mark.parametrize(
    ("shape", "state", "options"),
    [
        ((2, 6, 9), (2, 6, 3), {"activation": "silu"}),
        ((2, 6, 1), (2, 6, 3), {}),
        ((2, 6, 4), None, {"dilation": 2, "activation": "swish"}),
        ((4, 5, 2, 3), (4, 6, 2, 3), {"dilation": 2, "channels_last": 1}),
    ],
)
def test_causal_convolution(shape, state, options):
    inputs = [normal(*shape), normal(6, 1, 4), state and normal(6), state and normal(*state)]
    check_contrib("CausalConvWithState", inputs, free=1, n_outputs=2, constants=[1], **options)


def linear_inputs(heads=(2, 2, 2), sizes=(8, 8), decay=1, beta=2, length=5, past=True):
    """`heads` are those of the queries, keys and values, and `sizes` those of a key and a value."""
    widths = heads[0] * sizes[0], heads[1] * sizes[0], heads[2] * sizes[1]
    sequences = [normal(3, length, width, seed=seed) / 3 for seed, width in enumerate(widths)]
    gates = -abs(normal(3, length, heads[2] * decay)), abs(normal(3, length, beta, seed=1)) / 2
    return [*sequences, normal(3, heads[2], *sizes) if past else None, *gates]


@pytest.mark.parametrize(
    ("rule", "heads", "settings"),
    [
        ("gated_delta", (2, 2, 2), {"sizes": (16, 96)}),
        ("gated_delta", (2, 2, 4), {"decay": 8, "beta": 4, "length": 1}),
        ("gated_delta", (2, 4, 4), {"sizes": (5, 6), "beta": 1}),
        ("gated", (6, 2, 2), {"decay": 8, "past": False}),
        ("delta", (4, 2, 4), {"beta": 4}),
        ("linear", (2, 2, 2), {"sizes": (520, 3)}),
    ],
)
def test_linear_attention(rule, heads, settings):
    options = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule, "scale": 0.4 * (rule == "delta")}
    check_contrib("LinearAttention", linear_inputs(heads, **settings), free=1, n_outputs=2, **options)


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_the_gates_of_linear_attention(n_outputs):
    inputs = [normal(2, 3, 4) * 40, normal(4), -abs(normal(4, seed=1)), normal(2, 3, 4, seed=1)]
    check_contrib("LinearAttentionGate", inputs[: 2 + n_outputs], n_outputs=n_outputs, constants=[1, 2])


@pytest.mark.parametrize(
    ("activation", "dtype"), [("silu", np.float32), ("sigmoid", np.float32), ("swish", np.float16)]
)
def test_gated_rms_norm(activation, dtype):
    inputs = [normal(2, 3, 24, dtype=dtype), normal(8, dtype=dtype), normal(2, 3, 24, dtype=dtype, seed=1)]
    atol = 4e-3 if dtype == np.float16 else 2e-5
    check_contrib("GatedRMSNorm", inputs, atol=atol, constants=[1], activation=activation, epsilon=0.1)


def test_gated_add():
    check_contrib("GatedAdd", [normal(2, 3, 4), normal(2, 3, 4, seed=1), normal(2, 3, 1)])


CONV = [normal(1, 6, 4), normal(6, 1, 3)]
HEADS = {"q_num_heads": 2, "kv_num_heads": 2, "n_outputs": 2}


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "named"),
    [
        ("CausalConvWithState", CONV, {"activation": "relu", "n_outputs": 2}, "'relu' is not"),
        ("CausalConvWithState", CONV, {"ndim": 2, "n_outputs": 2}, "ndim.*not supported"),
        ("CausalConvWithState", [*CONV, None, normal(1, 6, 3)], {"n_outputs": 2}, "past_state"),
        ("LinearAttention", linear_inputs(), {**HEADS, "update_rule": "other"}, "update rules"),
        ("LinearAttention", linear_inputs(), {**HEADS, "q_num_heads": 3}, "multiple"),
        ("LinearAttention", linear_inputs(), {**HEADS, "state_window": 2}, "state_window.*not supported"),
        ("LinearAttention", linear_inputs()[:4], HEADS, "need a decay"),
        ("LinearAttention", linear_inputs(decay=3), HEADS, "its decay"),
        ("LinearAttentionGate", [normal(1, 2, 4), normal(4), normal(4)], {"n_outputs": 2}, "no output 1"),
        ("GatedRMSNorm", [normal(2, 9), normal(4), normal(2, 9)], {}, "multiple"),
        ("GatedAdd", [normal(2, 3)] * 3, {}, "gate"),
    ],
)
def test_bad_nodes_are_refused(op_type, inputs, options, named):
    check_invalid(op_type, inputs, named, **options)
