"""Schemas of the vendor operators that onnx does not describe."""

from typing import Any, NamedTuple

from onnx import AttributeProto

from onnxloom.graph.model import MICROSOFT, PRIVATE

UNBOUNDED = 2**31 - 1


class Absent(NamedTuple):
    """An attribute with no default."""

    kind: int
    required: bool = False


class Only(NamedTuple):
    """An attribute that is supported at its default alone."""

    default: Any


def _between(low: int, high: int) -> range:
    return range(low, high + 1)


_ONE, _TWO = _between(1, 1), _between(2, 2)
_INT, _FLOAT, _INTS = Absent(AttributeProto.INT), Absent(AttributeProto.FLOAT), Absent(AttributeProto.INTS)
_NEEDED_INT = Absent(AttributeProto.INT, required=True)
_STRING = Absent(AttributeProto.STRING)
_TOKENIZER = {
    "mark": _NEEDED_INT,
    "mincharnum": _NEEDED_INT,
    "pad_value": Absent(AttributeProto.STRING, required=True),
    "separators": Absent(AttributeProto.STRINGS),
    "tokenexp": _STRING,
}
_FLOATS, _NEEDED_INTS = Absent(AttributeProto.FLOATS), Absent(AttributeProto.INTS, required=True)
_CONV = {"auto_pad": "NOTSET", "group": 1, **dict.fromkeys(("kernel_shape", "dilations", "strides", "pads"), _INTS)}
_TILES = {"may_tile": 1, "usual_sizes": _INTS}
_CONV_GRADIENT = {"group": 1, "front": _NEEDED_INTS, "dilations": _INTS, "strides": _INTS, **_TILES}
_POOL = {"auto_pad": "NOTSET", "ceil_mode": 0, "kernel_shape": _NEEDED_INTS, "pads": _INTS, "strides": _INTS}
# A scale of 0 stands for the usual one.
_ATTENTION = {"num_heads": _NEEDED_INT, "mask_filter_value": -10000.0, "scale": 0.0, "unidirectional": 0}
_SELF_ATTENTION = {**_ATTENTION, "do_rotary": Only(0), "past_present_share_buffer": Only(0)}
_GROUP_QUERY = {
    **{"num_heads": _NEEDED_INT, "kv_num_heads": _NEEDED_INT, "scale": 0.0, "softcap": 0.0},
    **{"causal": 1, "local_window_size": -1, "do_rotary": 0, "rotary_interleaved": 0},
    **{"sliding_window_cache": 0, "smooth_softmax": -1},
    **dict.fromkeys(("qk_output", "kv_cache_bit_width"), Only(0)),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), Only("NONE")),
    # These concern only inputs that are refused.
    **dict.fromkeys(("q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"), _FLOAT),
}
_ROTARY = {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0, "is_packed_batching": Only(0)}
_CAUSAL_CONV = {
    **{"activation": "none", "channels_last": 0, "dilation": 1, "ndim": Only(1), "state_channels_last": Only(-1)},
    **dict.fromkeys(("input_channel_offset", "input_channels"), Only(0)),
    **dict.fromkeys(("state_length", "state_update_capacity", "state_window"), Only(0)),
}
_LINEAR_ATTENTION = {
    **{"kv_num_heads": _NEEDED_INT, "q_num_heads": _NEEDED_INT, "scale": 0.0, "update_rule": "gated_delta"},
    **{"chunk_size": 64, "state_window": Only(0)},
}
_SPARSE_ATTENTION = {
    **dict.fromkeys(("num_heads", "kv_num_heads", "sparse_block_size"), _NEEDED_INT),
    **{"scale": 0.0, "do_rotary": 0, "rotary_interleaved": 0},
}
_EXPERTS = {
    **{"activation_type": "relu", "activation_alpha": 1.0, "activation_beta": 0.0, "k": 1},
    **{"normalize_routing_weights": 0, "swiglu_fusion": 0, "swiglu_limit": _FLOAT},
    **dict.fromkeys(("swiglu_limit_after_activation", "use_sparse_mixer"), Only(0)),
}
_QUANTIZED_EXPERTS = {
    **_EXPERTS,
    **{"accuracy_level": 0, "expert_weight_bits": 4, "quant_type": Only("int"), "weights_prepacked": -1},
    **dict.fromkeys(("block_size", "fc1_expert_weight_bits", "fc2_expert_weight_bits", "fc3_expert_weight_bits"), _INT),
}
_QUANTIZED_LSTM = {
    **{"direction": "forward", "hidden_size": _INT, "input_forget": 0, "clip": _FLOAT},
    **{"activations": Absent(AttributeProto.STRINGS), "activation_alpha": _FLOATS, "activation_beta": _FLOATS},
}

# (domain, operator): (input count, output count, each attribute's default).
CONTRIB: dict[tuple[str, str], tuple[range, range, dict[str, Any]]] = {
    (MICROSOFT, "Attention"): (
        _between(2, 7),
        _between(1, 2),
        {**_SELF_ATTENTION, "qkv_hidden_sizes": _INTS, "do_rotary": 0, "rotary_embedding_dim": 0},
    ),
    (MICROSOFT, "BiasGelu"): (_TWO, _ONE, {}),
    (MICROSOFT, "CDist"): (_TWO, _ONE, {"metric": "sqeuclidean"}),
    (MICROSOFT, "CausalConvWithState"): (_between(2, 4), _between(2, 3), _CAUSAL_CONV),
    (MICROSOFT, "DequantizeLinear"): (_between(2, 3), _ONE, {"axis": _INT}),
    (MICROSOFT, "DynamicQuantizeLSTM"): (_between(12, 12), _between(0, 3), _QUANTIZED_LSTM),
    (MICROSOFT, "DynamicQuantizeMatMul"): (_between(3, 5), _ONE, {}),
    (MICROSOFT, "EmbedLayerNormalization"): (
        _between(7, 9),
        _between(1, 3),
        {"epsilon": 1e-12, "mask_index_type": _INT},
    ),
    (MICROSOFT, "FastGelu"): (_between(1, 2), _ONE, {}),
    (MICROSOFT, "FusedConv"): (_between(2, 4), _ONE, {**_CONV, "activation": _STRING, "activation_params": _FLOATS}),
    (MICROSOFT, "FusedGemm"): (
        _between(2, 3),
        _ONE,
        {
            "alpha": 1.0,
            "beta": 1.0,
            "transA": 0,
            "transB": 0,
            "activation": _STRING,
            **dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma"), _FLOAT),
        },
    ),
    (MICROSOFT, "FusedMatMul"): (
        _TWO,
        _ONE,
        {"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0},
    ),
    (MICROSOFT, "GatedAdd"): (_between(3, 4), _ONE, {}),
    (MICROSOFT, "GatedRMSNorm"): (_between(3, 3), _ONE, {"activation": "silu", "epsilon": 1e-5}),
    (MICROSOFT, "GatherBlockQuantized"): (
        _between(3, 4),
        _ONE,
        {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    ),
    (MICROSOFT, "Gelu"): (_ONE, _ONE, {}),
    (MICROSOFT, "GroupQueryAttention"): (_between(7, 17), _between(1, 4), _GROUP_QUERY),
    (MICROSOFT, "Inverse"): (_ONE, _ONE, {}),
    (MICROSOFT, "LinearAttention"): (_between(3, 6), _TWO, _LINEAR_ATTENTION),
    (MICROSOFT, "LinearAttentionGate"): (_between(3, 4), _between(1, 2), {}),
    (MICROSOFT, "MRotaryEmbedding"): (
        _between(4, 4),
        _ONE,
        {**_ROTARY, "mrope_layout": 0, "mrope_section": _NEEDED_INTS, "scale": 1.0},
    ),
    (MICROSOFT, "MatMulBnb4"): (
        _between(3, 3),
        _ONE,
        {"training_mode": 0, "transB": 1, **dict.fromkeys(("K", "N", "block_size", "quant_type"), _NEEDED_INT)},
    ),
    (MICROSOFT, "MatMulIntegerToFloat"): (_between(4, 7), _ONE, {}),
    (MICROSOFT, "MatMulNBits"): (
        _between(3, 6),
        _ONE,
        {"bits": 4, "accuracy_level": 0, "weight_prepacked": 0, **dict.fromkeys(("K", "N", "block_size"), _NEEDED_INT)},
    ),
    (MICROSOFT, "MoE"): (_between(5, 8), _ONE, _EXPERTS),
    (MICROSOFT, "MultiHeadAttention"): (_between(1, 10), _between(1, 4), _ATTENTION),
    (MICROSOFT, "MurmurHash3"): (_ONE, _ONE, {"positive": 1, "seed": 0}),
    (MICROSOFT, "NhwcMaxPool"): (_ONE, _ONE, {**_POOL, "dilations": _INTS}),
    (MICROSOFT, "QAttention"): (_between(5, 9), _between(1, 2), _SELF_ATTENTION),
    (MICROSOFT, "QEmbedLayerNormalization"): (_between(18, 18), _TWO, {"epsilon": 1e-12}),
    (MICROSOFT, "QGemm"): (_between(6, 9), _ONE, {"alpha": 1.0, "transA": 0, "transB": 0}),
    (MICROSOFT, "QLinearAdd"): (_between(7, 8), _ONE, {}),
    (MICROSOFT, "QLinearAveragePool"): (_between(4, 5), _ONE, {**_POOL, "channels_last": 0, "count_include_pad": 0}),
    (MICROSOFT, "QLinearConcat"): (_between(3, UNBOUNDED), _ONE, {"axis": _NEEDED_INT}),
    (MICROSOFT, "QLinearConv"): (_between(8, 9), _ONE, {**_CONV, "channels_last": 0}),
    (MICROSOFT, "QLinearGlobalAveragePool"): (_between(5, 5), _ONE, {"channels_last": 0}),
    (MICROSOFT, "QLinearLeakyRelu"): (_between(4, 5), _ONE, {"alpha": 0.01}),
    (MICROSOFT, "QLinearMul"): (_between(7, 8), _ONE, {}),
    (MICROSOFT, "QLinearReduceMean"): (_between(4, 5), _ONE, {"axes": _NEEDED_INTS, "keepdims": _NEEDED_INT}),
    (MICROSOFT, "QLinearSigmoid"): (_between(4, 5), _ONE, {}),
    (MICROSOFT, "QLinearSoftmax"): (_between(5, 5), _ONE, {"axis": -1, "opset": _NEEDED_INT}),
    (MICROSOFT, "QLinearWhere"): (_between(9, 9), _ONE, {}),
    (MICROSOFT, "QMoE"): (_between(6, 21), _ONE, _QUANTIZED_EXPERTS),
    (MICROSOFT, "QuantizeLinear"): (_between(2, 3), _ONE, {"axis": _INT}),
    (MICROSOFT, "QuickGelu"): (_ONE, _ONE, {"alpha": 1.702}),
    (MICROSOFT, "RotaryEmbedding"): (_between(4, 4), _ONE, {**_ROTARY, "scale": Only(1.0)}),
    (MICROSOFT, "SkipLayerNormalization"): (_between(3, 5), _between(1, 4), {"epsilon": 1e-12}),
    (MICROSOFT, "SkipSimplifiedLayerNormalization"): (_between(3, 4), _between(1, 4), {"epsilon": 1e-12}),
    (MICROSOFT, "SparseAttention"): (_between(9, 11), _between(3, 3), _SPARSE_ATTENTION),
    (MICROSOFT, "Tokenizer"): (_ONE, _ONE, _TOKENIZER),
    (PRIVATE, "TokenNumbers"): (_ONE, _ONE, {**_TOKENIZER, "words": Absent(AttributeProto.STRINGS, required=True)}),
    (PRIVATE, "RunSeed"): (_between(0, 0), _ONE, {}),
    (PRIVATE, "Probit"): (_ONE, _ONE, {}),
    (PRIVATE, "ForestShapley"): (
        _between(2, 4),
        _ONE,
        {"patterns": _STRING, **dict.fromkeys(("size", "scratch_bytes", "block_rows", "work"), _NEEDED_INT)},
    ),
    (PRIVATE, "GroupedProduct"): (_between(3, 5), _ONE, {"bits": 0, "accuracy_level": 0}),
    (PRIVATE, "LinearRecurrence"): (_between(4, 6), _TWO, {}),
    (PRIVATE, "MaskedAttention"): (_between(4, 4), _ONE, {"scale": 1.0, "softcap": 0.0, "zero_nan": 0}),
    (PRIVATE, "MaskedSoftmax"): (_between(2, 5), _between(3, 3), {"left": _NEEDED_INT, "right": _NEEDED_INT}),
    (PRIVATE, "MatMulWithin"): (_between(4, 4), _ONE, {}),
    (PRIVATE, "Prefix"): (_TWO, _ONE, {"axis": _NEEDED_INT}),
    # Its present is its past with the new tokens written, so it can take the past's memory.
    (PRIVATE, "GroupQueryAttention"): (_between(7, 17), _between(3, 4), _GROUP_QUERY),
    (PRIVATE, "AdamUpdate"): (_between(9, 10), _between(3, 3), {}),
    (PRIVATE, "TrainedConv"): (_between(2, 3), _ONE, {**_CONV, **_TILES}),
    (PRIVATE, "ConvInputGradient"): (_between(3, 3), _ONE, _CONV_GRADIENT),
    (PRIVATE, "ConvFilterGradient"): (_between(3, 3), _ONE, _CONV_GRADIENT),
    (PRIVATE, "MaxPoolGradient"): (_between(3, 3), _ONE, {**_POOL, "dilations": _INTS}),
    (PRIVATE, "PairwiseCoupling"): (_ONE, _ONE, {"classes": _NEEDED_INT}),
    # onnxruntime's optimizer writes these into the default domain, the first where the opset is too old to have it.
    ("", "LayerNormalization"): (_between(2, 3), _between(1, 3), {"axis": -1, "epsilon": 1e-5, "stash_type": 1}),
    ("", "SimplifiedLayerNormalization"): (_TWO, _between(1, 2), {"axis": -1, "epsilon": 1e-5, "stash_type": 1}),
    # ONNX has dropped these, or had them as experimental ones before their first standard version.
    ("", "Affine"): (_ONE, _ONE, {"alpha": 1.0, "beta": 0.0}),
    ("", "Crop"): (_ONE, _ONE, {"border": _INTS, "scale": _INTS}),
    ("", "DynamicSlice"): (_between(3, 4), _ONE, {}),
    ("", "ImageScaler"): (_ONE, _ONE, {"scale": 1.0, "bias": _FLOATS}),
    ("", "MeanVarianceNormalization"): (_ONE, _ONE, {"across_channels": 0, "normalize_variance": 1}),
    ("", "ParametricSoftplus"): (_ONE, _ONE, {"alpha": 1.0, "beta": 1.0}),
    ("", "Scale"): (_ONE, _ONE, {"scale": 1.0}),
    ("", "ScaledTanh"): (_ONE, _ONE, {"alpha": 1.0, "beta": 1.0}),
    ("", "ThresholdedRelu"): (_ONE, _ONE, {"alpha": 1.0}),
}

# The inputs and the outputs at the end of an operator's lists that are not supported.
UNSUPPORTED_VALUES: dict[tuple[str, str], tuple[tuple[str, ...], tuple[str, ...]]] = {
    (MICROSOFT, "Attention"): (("past_sequence_length",), ()),
    (MICROSOFT, "CausalConvWithState"): ((), ("state_update",)),
    (MICROSOFT, "GatedAdd"): (("gate_weight",), ()),
    (MICROSOFT, "GroupQueryAttention"): (
        ("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"),
        ("output_qk",),
    ),
    (MICROSOFT, "MultiHeadAttention"): (("past_sequence_length", "cache_indirection"), ()),
    (MICROSOFT, "QMoE"): (
        tuple(f"fc{layer}_{kind}_scale" for kind in ("global", "act", "act_block") for layer in (1, 2)),
        (),
    ),
}
