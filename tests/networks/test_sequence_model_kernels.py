"""Recurrence, attention and gated units."""

import numpy as np
import pytest
from onnx import parser

import onnxloom
from support.draws import run_node, run_oracle
from support.models import assert_same, run
from support.networks import check_network_nodes, reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}


def time_major_oracle(op_type, inputs, options):
    """onnxruntime lacks layout=1, which only swaps axes."""
    if not options.get("layout"):
        return run_oracle(op_type, inputs, options)
    inputs = [x.swapaxes(0, 1).copy() if x is not None and n in (0, 5, 6) else x for n, x in enumerate(inputs)]
    y, *states = run_oracle(op_type, inputs, options | {"layout": 0})
    return [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]


@pytest.mark.parametrize("op_type", GATES)
def test_recurrent_layers(op_type):
    def make(draw):
        dtype, direction = draw.dtype(), draw.choice(["forward", "reverse", "bidirectional"])
        passes, layout = 1 + (direction == "bidirectional"), int(draw.opset >= 14 and draw.flag())
        steps, batch, features, hidden = (draw.between(1, 4) for _ in range(4))
        rows, state = GATES[op_type] * hidden, (batch, passes, hidden) if layout else (passes, batch, hidden)
        shapes = (
            (batch, steps, features) if layout else (steps, batch, features),
            (passes, rows, features),
            (passes, rows, hidden),
        )
        optional = {"B": (passes, 2 * rows), "initial_h": state, "initial_c": state, "P": (passes, 3 * hidden)}
        settings = {name: draw.tensor(shape, dtype, -1, 1) for name, shape in optional.items() if draw.flag()}
        if draw.flag():
            settings["sequence_lens"] = draw.tensor(batch, np.int32, 0, steps)
        if draw.flag():
            settings["clip"] = 0.75
        if draw.flag():
            names = (
                ["HardSigmoid", "Affine", "ScaledTanh"]
                if op_type == "RNN"
                else ["HardSigmoid", "Softsign", "Elu", "Tanh", "LeakyRelu", "Relu"]
            )
            settings["activations"] = [draw.choice(names) for _ in range(passes * ACTIVATIONS[op_type])]
            settings |= {"activation_alpha": [0.25, 0.5, 0.125] * 2, "activation_beta": [0.5, 0.25] * 3}
        settings |= {"linear_before_reset": draw.flag(), "input_forget": draw.flag(), "layout": layout}
        inputs = [draw.tensor(shape, dtype, -1, 1) for shape in shapes]
        return draw.node(
            *inputs, direction=direction, hidden_size=hidden, n_outputs=len(draw.schema.outputs), **settings
        )

    check_network_nodes(op_type, make, 50, time_major_oracle)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_lstm_of_nothing(steps, batch):
    y, h, _ = run_node("LSTM", np.ones((steps, batch, 1)), np.ones((1, 8, 1)), np.ones((1, 8, 2)), n_outputs=3)
    assert (y.shape, h.shape) == ((steps, 1, batch, 2), (1, batch, 2))


def test_sequence_lens_must_fit():
    ones = np.ones((1, 1, 1))
    with pytest.raises(onnxloom.RunError, match="between 0 and 1"):
        run_node("RNN", ones, ones, ones, None, np.array([2], np.int32))


def test_attention():
    def make(draw):
        dtype, shared = draw.dtype(), draw.between(1, 2)
        heads, (queries, keys, size, value_size) = shared * draw.between(1, 2), (draw.between(1, 4) for _ in range(4))
        shapes = [(2, heads, queries, size), (2, shared, keys, size), (2, shared, keys, value_size)]
        # Against the specification, onnx.reference caps the raw scores of mode 0 too.
        mode = draw.between(0, 3)
        settings = {"is_causal": draw.flag(), "softcap": 2.0 * draw.flag() * (mode > 0), "qk_matmul_output_mode": mode}
        settings |= {"left_window_size": draw.between(-1, 2), "n_outputs": draw.choice([1, 4])}
        if not settings["is_causal"]:
            settings["right_window_size"] = draw.between(-1, 2)
        if draw.flag():
            shapes = [(batch, length, count * width) for batch, count, length, width in shapes]
            settings |= {"q_num_heads": heads, "kv_num_heads": shared, "scale": 0.25}
        if draw.flag():
            settings["past_key"], settings["past_value"] = (
                draw.tensor((2, shared, 2, n), dtype) for n in (size, value_size)
            )
            keys += 2
        elif settings["n_outputs"] == 1 and draw.flag():
            settings["nonpad_kv_seqlen"] = draw.tensor(2, np.int64, 0, keys)
        if draw.flag():
            settings["attn_mask"] = draw.tensor((*draw.narrowed((2, heads)), queries, keys), draw.choice([bool, dtype]))
        return draw.node(*(draw.tensor(shape, dtype, -2, 2) for shape in shapes), **settings)

    check_network_nodes("Attention", make, 60, reference)


def test_attention_shows_its_raw_scores_uncapped():
    x = np.full((1, 1, 1, 1), 3.0)
    assert run_node("Attention", x, x, x, opset=23, softcap=1.0, n_outputs=4)[3].item() == 9


def test_flex_attention_modifiers_see_outer_values():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 23, "ai.onnx.preview": 1]>
        g (float[1, 2, 3, 4] q, float[1, 1, 5, 4] k, float[3, 5] bias) => (y) {
            y = ai.onnx.preview.FlexAttention <
                score_mod = m (float[1, 2, 3, 5] s) => (t) { t = Add (s, bias) }
            > (q, k, k)
        }""")
    q, k, bias = (
        np.random.default_rng(0).normal(size=s).astype(np.float32) for s in ((1, 2, 3, 4), (1, 1, 5, 4), (3, 5))
    )
    assert_same(run(model, {"q": q, "k": k, "bias": bias}), reference("Attention", [q, k, k, bias], {"opset": 23}))
    assert onnxloom.infer_shapes(model)["y"].shape == (1, 2, 3, 4)


def test_linear_attention():
    def make(draw):
        dtype, rule = draw.dtype(), draw.choice(["linear", "gated", "delta", "gated_delta"])
        shared, factor, length, size, value_size = (draw.between(1, 3) for _ in range(5))
        own_values = draw.opset >= 29 and draw.flag()
        queries, values = (shared, shared * factor) if own_values else (shared * factor, shared)
        widths = queries * size, shared * size, values * value_size
        settings = {"q_num_heads": queries, "kv_num_heads": shared, "v_num_heads": values * own_values}
        if "gated" in rule:
            settings["decay"] = draw.tensor((2, length, values * draw.choice([1, size])), dtype, -1, 0)
        if "delta" in rule:
            settings["beta"] = draw.tensor((2, length, draw.choice([1, values])), dtype, 0, 1)
        if draw.flag():
            settings["past_state"] = draw.tensor((2, values, size, value_size), dtype)
        inputs = [draw.tensor((2, length, width), dtype, -1, 1) for width in widths]
        return draw.node(*inputs, update_rule=rule, n_outputs=len(draw.schema.outputs), **settings)

    check_network_nodes("LinearAttention", make, 25, reference)


def test_rotary_embedding():
    def make(draw):
        dtype, half = draw.dtype(), draw.between(1, 3)
        x = draw.tensor(draw.choice([(2, 3, 4, 6), (2, 4, 18)]), dtype)
        positions = draw.tensor((2, 4), np.int64, 0, 8) if draw.flag() else None
        caches = draw.tensor((2, 2, 4, half) if positions is None else (2, 9, half), dtype, -1, 1)
        settings = {"interleaved": draw.flag(), "rotary_embedding_dim": 2 * half % 6, "num_heads": 3}
        return draw.node(x, *caches, positions, **settings)

    check_network_nodes("RotaryEmbedding", make, 15, reference)


@pytest.mark.parametrize("op_type", ["GeGLU", "SwiGLU"])
def test_gated_units(op_type):
    def make(draw):
        operands = draw.tensor((2, *draw.shape(1, empty=False)), draw.dtype())
        return draw.node(*operands, alpha=0.5, approximate=draw.choice(["none", "tanh"]))

    check_network_nodes(op_type, make, 10, reference)
    with pytest.raises(onnxloom.RunError, match="same shape"):
        run_node(op_type, np.ones(2), np.ones(1), opset=29)
