"""Mixtures of experts, MatMulBnb4, which shares their routine, and Inverse."""

import numpy as np
import pytest

import onnxloom
from support.contrib import check_contrib, check_invalid, contrib_node, integers
from support.models import assert_same, run, run_onnxruntime
from support.native import check_native, normal

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}


def float_experts(tokens=(13,), hidden=140, inner=21, halves=1):
    """Five experts. The first four inputs after the router's are their weights and biases."""
    up, down = normal(5, halves * inner, hidden) / 12, normal(5, hidden, inner, seed=1) / 5
    return [
        normal(*tokens, hidden),
        normal(int(np.prod(tokens)), 5),
        up,
        normal(5, halves * inner),
        down,
        normal(5, hidden),
    ]


def stored(inputs):
    return [position for position, value in enumerate(inputs[:14]) if position > 1 and value is not None]


def quantized_experts(bits, block, zeros):
    def layer(rows, depth):
        shape = (4, rows, depth // block) if block else (4, rows)
        scales = (abs(normal(*shape)) + 0.5) / 2**bits / 4
        origins = integers(np.uint8, *shape[:-1], -(-shape[-1] * bits // 8)) if zeros else None
        return [integers(np.uint8, 4, rows, depth * bits // 8), scales, normal(4, rows)], origins

    (up, up_zeros), (down, down_zeros) = layer(96, 144), layer(144, 48)
    return [normal(11, 144), normal(11, 4), *up, *down, None, None, None, up_zeros, down_zeros]


@pytest.mark.parametrize(
    "options",
    [
        {"activation_type": "relu"},
        {"activation_type": "gelu", "k": 5},
        {"activation_type": "silu", "k": 2, "normalize_routing_weights": 1},
        {"activation_type": "identity", "k": 2},
        {**SWIGLU, "k": 3, "swiglu_limit": 0.8},
    ],
    ids=lambda options: options["activation_type"],
)
def test_float_experts(options):
    inputs = float_experts((2, 7), halves=1 + ("swiglu_fusion" in options))
    check_contrib("MoE", inputs, free=1, constants=stored(inputs), **options)


def test_experts_that_are_fed():
    check_contrib("MoE", float_experts(), free=0, k=2)
    check_contrib(
        "QMoE", quantized_experts(4, 16, True), free=0, k=2, block_size=16, normalize_routing_weights=1, **SWIGLU
    )


@pytest.mark.parametrize("fusion", [0, 2])
def test_the_other_layouts_of_swiglu_equal_the_interleaved_one(fusion):
    x, logits, up, bias, *down = inputs = float_experts(halves=2)
    want = run_onnxruntime(*contrib_node("MoE", inputs, k=2, **SWIGLU))
    gate, linear = ([up[:, side::2], bias[:, side::2]] for side in (0, 1))
    joined = [np.concatenate(pair, 1) for pair in zip(gate, linear, strict=True)]
    inputs = [x, logits, *joined, *down] if fusion else [x, logits, *gate, *down, *linear]
    model, feeds = contrib_node("MoE", inputs, constants=stored(inputs), k=2, **{**SWIGLU, "swiglu_fusion": fusion})
    assert_same(check_native(model, feeds).run(None, feeds), want, 1e-4, 2e-5)


@pytest.mark.parametrize(
    ("activation", "gated"),
    [
        ("silu", lambda gate, linear: gate / (1 + np.exp(-gate)) * linear),
        ("relu2", lambda gate, linear: np.maximum(gate, 0) ** 2 * linear),
        ("geglu", lambda gate, linear: gate / (1 + np.exp(-1.5957691 * (gate + 0.044715 * gate**3))) * linear),
    ],
)
def test_a_third_projection_multiplies_the_first(activation, gated):
    x, logits, up, _, down, _ = float_experts()
    third, best = up[::-1].copy(), logits.argmax(1)
    want = down[best] @ gated(up[best] @ x[..., None], third[best] @ x[..., None])
    inputs = [x, logits, up, None, down, None, third]
    node = contrib_node("MoE", inputs, activation_type=activation, normalize_routing_weights=1)
    assert_same(run(*node), [want[..., 0]], 1e-4, 2e-5)


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 16, False), (4, 16, True), (4, 0, True), (8, 0, False), (8, 0, True), (2, 16, True)],
)
def test_quantized_experts(bits, block, zeros):
    inputs = quantized_experts(bits, block, zeros)
    options = {"expert_weight_bits": bits, "block_size": block or None, "k": 2, "normalize_routing_weights": 1}
    check_contrib("QMoE", inputs, free=1, constants=stored(inputs), **options, **SWIGLU)


@pytest.mark.parametrize("normalize", [0, 1])
def test_experts_weighed_otherwise_than_they_are_ranked(normalize):
    inputs = [*quantized_experts(4, 0, False), None, abs(normal(11, 4, seed=2))]
    check_contrib("QMoE", inputs, free=1, constants=stored(inputs), k=2, normalize_routing_weights=normalize, **SWIGLU)


def test_quantized_experts_of_mixed_widths_equal_their_floats():
    """onnxruntime's QMoE on a CPU normalizes whatever the attribute says, and its MoE does not."""
    x, logits, up, up_scales, up_bias, *_ = quantized_experts(4, 16, False)
    down, down_scales, down_bias = quantized_experts(8, 16, False)[5:8]
    fields = np.stack([up & 15, up >> 4], -1).reshape(4, 96, 144)
    floats = (np.float32(fields) - 8) * up_scales.repeat(16, 2), (np.float32(down) - 128) * down_scales.repeat(16, 2)
    want = run_onnxruntime(*contrib_node("MoE", [x, logits, floats[0], up_bias, floats[1], down_bias], k=2, **SWIGLU))
    inputs = [x, logits, up, up_scales, up_bias, down, down_scales, down_bias]
    options = {"block_size": 16, "fc2_expert_weight_bits": 8, "k": 2, **SWIGLU}
    model, feeds = contrib_node("QMoE", inputs, constants=stored(inputs), **options)
    assert_same(check_native(model, feeds).run(None, feeds), want, 1e-4, 2e-5)


def test_a_token_depends_on_no_other_token_nor_on_experts_that_it_leaves_out(engine):
    inputs = quantized_experts(4, 16, False)
    inputs[1][:, 2], inputs[3][2], inputs[6][2] = -100, np.nan, np.nan
    model, feeds = contrib_node("QMoE", inputs, constants=stored(inputs), k=2, block_size=16, **SWIGLU)
    for info in model.graph.input:
        info.type.tensor_type.shape.dim[0].dim_param = "tokens"
    session = onnxloom.InferenceSession(model, engine=engine)
    (together,) = session.run(None, feeds)
    assert np.isfinite(together).all()
    for count in (0, 1, 3):
        (alone,) = session.run(None, {name: value[:count] for name, value in feeds.items()})
        assert_same(alone, together[:count], 0, 0 if engine == "compiled" else 1e-5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "named"),
    [
        ("MoE", float_experts(), {"k": 6}, "number of experts"),
        ("MoE", float_experts(), {"activation_type": "tanh"}, "'tanh' is not"),
        ("MoE", float_experts(halves=2), {"activation_type": "swiglu"}, "swiglu_fusion"),
        ("MoE", float_experts(halves=2), {}, "fc2_experts_weights must have rows of 42"),
        ("MoE", float_experts(), {"use_sparse_mixer": 1}, "use_sparse_mixer.*not supported"),
        ("QMoE", quantized_experts(4, 16, False), {**SWIGLU, "block_size": 32}, "fc1_scales"),
        ("QMoE", quantized_experts(4, 0, False), {**SWIGLU, "expert_weight_bits": 3}, "3 bits"),
        ("QMoE", quantized_experts(4, 0, False), {**SWIGLU, "weights_prepacked": 1}, "prepacked"),
        ("QMoE", quantized_experts(4, 0, False), {**SWIGLU, "quant_type": "fp4"}, "quant_type.*not supported"),
    ],
)
def test_bad_experts_are_refused(op_type, inputs, options, named):
    check_invalid(op_type, inputs, named, constants=stored(inputs), **options)


def four_bit_weights(depth, columns, block):
    return [integers(np.uint8, (depth * columns + 1) // 2), abs(normal(-(-depth * columns // block))) / 4]


@pytest.mark.parametrize(
    ("shape", "columns", "block", "options"),
    [
        ((2, 5, 192), 70, 64, {"quant_type": 1}),
        ((1, 512), 9, 256, {"quant_type": 0}),
        ((4, 21), 5, 16, {"quant_type": 1}),
        ((4, 21), 5, 16, {"quant_type": 0, "constants": []}),
    ],
)
def test_matmul_bnb4(shape, columns, block, options):
    options = {"K": shape[-1], "N": columns, "block_size": block, "constants": [1, 2], **options}
    inputs = [normal(*shape), *four_bit_weights(options["K"], columns, block)]
    check_contrib("MatMulBnb4", inputs, free=len(shape) - 1, **options)


def test_matmul_bnb4_with_weights_that_are_not_transposed():
    """onnxruntime on a CPU gets this wrong, so it only unpacks them."""
    x, weights = normal(4, 5), four_bit_weights(32, 5, 16)
    options = {"K": 32, "N": 5, "block_size": 16, "quant_type": 1, "constants": [1, 2]}
    (transposed,) = run_onnxruntime(*contrib_node("MatMulBnb4", [np.eye(32, dtype=np.float32), *weights], **options))
    model, feeds = contrib_node("MatMulBnb4", [x, *weights], transB=0, **options)
    assert_same(check_native(model, feeds).run(None, feeds), [x @ transposed.T])


@pytest.mark.parametrize(("options", "named"), [({"quant_type": 2}, "quant_type"), ({"N": 4}, "32 bytes and 4 scales")])
def test_a_bad_matmul_bnb4_is_refused(options, named):
    options = {"K": 16, "N": 3, "block_size": 16, "quant_type": 1, "constants": [1, 2], **options}
    check_invalid("MatMulBnb4", [normal(2, 16), *four_bit_weights(16, 3, 16)], named, **options)


@pytest.mark.parametrize("shape", [(1, 1), (5, 2, 3, 3), (8, 8), (2, 21, 21)])
def test_inverse(shape):
    check_contrib("Inverse", [normal(*shape, dtype=np.float64)], free=len(shape), atol=1e-10)


def test_inverse_of_float32_needs_a_pivot_for_a_zero():
    check_contrib("Inverse", [np.float32([[0, 2, 1], [1, 0, 0], [3, 1, 0]])])


@pytest.mark.parametrize(("x", "named"), [(np.ones((2, 3, 3), np.float32), "singular"), (normal(2, 3), "Inverse")])
def test_a_matrix_with_no_inverse_is_refused(x, named):
    check_invalid("Inverse", [x], named)
