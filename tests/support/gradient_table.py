"""The cases of the gradient rules, by family."""

import numpy as np

from support.gradient_cases import MS, Fed, Fixed, between, f32, graph, i32, normal, op
from support.gradient_control_table import CONTROL

_ANYWHERE = """Abs Asinh Atan Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Mish Neg
Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu"""
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_ZEROS = np.array([[1.5, 0, 2, -1], [0, 3, 0, 2], [0.5, 2, -1, 3], [0, 0, 0, 2]])

ELEMENTWISE = [
    *(op(name, 3 * normal(3, 4)) for name in _ANYWHERE.split()),
    *(op(name, between(0.1, 0.9, 5)) for name in ("Acos", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt", "Tan")),
    *(op(name, between(0.1, 0.9, 5), opset=29) for name in ("Expm1", "Log1p")),
    op("Acosh", between(1.5, 3, 4)),
    op("Celu", (6,), alpha=0.7, opset=28),
    op("Gelu", (6,), approximate="tanh"),
    op("Shrink", (9,), bias=0.2),
    op("Swish", (6,), alpha=1.5, opset=24),
    op("PRelu", (2, 3, 4), (3, 1)),
    *(op(name, (2, 1, 4), (3, 1)) for name in ("Add", "Sub", "Mul", "Div")),
    op("Mul", (), (2, 3)),
    op("Add", (1, 3), (0, 3)),
    op("Mod", 5 * normal(3, 4), between(1, 2, 4), fmod=1),
    op("Pow", between(0.5, 2, 3, 4), (4,)),
    op("Pow", np.array([-2.0, 0.0, 0.0, 1.5]), [3, 0, 2, -1]),
    *(op(name, (2, 3), (3,), (2, 1)) for name in ("Sum", "Mean", "Max", "Min")),
    op("Where", Fed(np.array([[True], [False]])), (3,), (2, 3)),
    op("Clip", (9,), np.array(-0.5), np.array(0.4)),
    op("Clip", (9,), np.array(0.5), np.array(-0.4)),
    op("Clip", (9,), None, np.array(0.4)),
    op("Range", np.array(0.3), np.array(2.0), np.array(0.4)),
    op("CastLike", (3,), (2,)),
    graph("Cast", "y = Cast <to = CODE> (x)", x=(3,)),
    op("Dropout", (3, 4), outputs=2),
    op("Dropout", (3, 4), Fixed(np.float32(0.3)), Fed(np.array(False))),
    op("Dropout", (3, 4), Fixed(np.float32(0.3)), True, seed=3),
]

REDUCE = [
    *(op(f"Reduce{k}", between(0.5, 2, 2, 3, 4), [0, -1], keepdims=0) for k in _REDUCTIONS.split()),
    *(op(f"Reduce{k}", between(0.5, 2, 2, 3)) for k in ("Mean", "Max", "Prod", "LogSum")),
    op("ReduceMean", (2, 3, 4), Fed(np.array([2, 0])), keepdims=0),
    op("ReduceMean", (2, 3), noop_with_empty_axes=1),
    op("ReduceMax", (2, 3), np.zeros(0, np.int64), keepdims=0),
    op("ReduceSum", (2, 3), [1]),
    op("ReduceProd", _ZEROS, [1]),
    *(op("CumSum", (3, 4), -1, exclusive=k, reverse=1 - k) for k in (0, 1)),
    *(op("CumProd", _ZEROS, 1, exclusive=k, reverse=k, opset=26) for k in (0, 1)),
    op("TopK", (3, 5), [2], outputs=2),
    op("TopK", (4, 3), [3], axis=0, largest=0, outputs=2),
    *(op(name, (2, 3, 4), axis=1) for name in ("Softmax", "LogSoftmax")),
    op("NegativeLogLikelihoodLoss", (3, 4), Fed(np.array([0, 3, 1]))),
    op("NegativeLogLikelihoodLoss", (2, 3, 2), [[0, 2], [1, 1]], between(1, 2, 3), reduction="none"),
    op("SoftmaxCrossEntropyLoss", (3, 4), [0, -100, 1], between(1, 2, 4), ignore_index=-100, outputs=2),
    op("SoftmaxCrossEntropyLoss", (3, 4), i32(0, 2, 1), ignore_index=2, reduction="sum"),
]

_EQUATIONS = {
    "ij,jk->ik": [(2, 3), (3, 4)],
    "bij,bjk": [(2, 2, 3), (2, 3, 4)],
    "...ij,...jk->...ik": [(2, 1, 2, 3), (1, 3, 3, 2)],
    "i...,i->...": [(2, 3, 2), (2,)],
    "ii->i": [(3, 3)],
    "...ii": [(2, 3, 3)],
    "ij->": [(2, 3)],
    "ij,k,j->ki": [(2, 3), (4,), (3,)],
    "ij,ij->j": [(1, 3), (2, 3)],
    "ia,ib->": [(2, 3), (2, 2)],
}
_PRODUCTS = [[(3,), (3,)], [(3,), (3, 2)], [(2, 4, 3), (3,)], [(2, 4, 3), (3, 2)], [(3,), (2, 3, 4)], [(2, 3), (3, 4)]]
LINALG = [
    *(op("MatMul", *shapes) for shapes in _PRODUCTS),
    op("MatMul", (2, 1, 2, 3), (3, 3, 4)),
    op("MatMul", (2, 3), (2, 3, 4)),
    op("Gemm", (2, 3), (3, 4)),
    op("Gemm", (3, 2), (3, 4), (2, 1), transA=1, alpha=0.5, beta=2.0),
    op("Gemm", (2, 3), (4, 3), (4,), transB=1),
    op("Gemm", (3, 2), (4, 3), (), transA=1, transB=1),
    *(op("Einsum", *shapes, equation=equation) for equation, shapes in _EQUATIONS.items()),
    op("Gemm", (2, 2, 3), (4, 3), (4,), transB=1, alpha=0.5, opset=29),
    op("Gemm", (2, 3, 2), (3, 4), (2, 1), transA=1, opset=29),
    op("Gemm", (3,), (3, 4), (4,), opset=29),
    op("Det", (2, 3, 3)),
    op("Det", np.ones((2, 2))),
]

MOVEMENT = [
    op("Reshape", (2, 3, 4), [0, -1]),
    op("Flatten", (2, 3, 4), axis=2),
    op("Squeeze", (2, 1, 3), [1]),
    op("Unsqueeze", (2, 3), [0, -1]),
    op("Expand", (3, 1), [2, 1, 4]),
    op("Expand", (3, 1), Fed(np.array([2, 3, 1]))),
    op("Transpose", (2, 3, 4), perm=[1, 2, 0]),
    op("Transpose", (2, 3, 4)),
    op("Concat", (2, 1), (2, 3), (2, 0), axis=-1),
    op("Split", (2, 5), axis=1, num_outputs=2, outputs=2),
    graph("Split", "a, y, c = Split (x, sizes)", x=(6, 2), sizes=[1, 2, 3]),
    op("Slice", (4, 5), [1, -3], [3, 2**63 - 1]),
    op("Slice", (4, 5), [9], [12], [0]),
    op("Slice", (4, 5), Fed(i32(-(2**31))), Fed(i32(-1)), Fed(i32(-1))),
    op("Slice", (4, 5), [-1, 0], [-9, 5], [0, 1], [-2, 3]),
    graph(
        "Slice",
        "part = Slice (x, one, end, one) y = Transpose <perm = [1, 2, 0]> (part)",
        **{"x": (2, 4, 3), "one": [1], "end": [3]},
    ),
    op("Tile", (2, 3), [2, 3]),
    op("Pad", (3, 4), [1, -1, 0, 2], np.array(0.5)),
    *(op("Pad", (3, 4), [2, 1], None, [-1], mode=mode) for mode in ("reflect", "edge", "wrap")),
    op("CenterCropPad", (5, 2), [2, 5]),
    *(op("DepthToSpace", (1, 8, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    op("SpaceToDepth", (1, 2, 4, 2), blocksize=2),
]

_ROWS, _PLACES = [[1, 1, 0], [2, 1, -1]], [[0], [2], [0]]
INDEXING = [
    op("Gather", (4, 3), Fed(np.array([[0, 3], [-1, 0]]))),
    op("Gather", (2, 4, 3), np.int32(-2), axis=-2),
    op("GatherElements", (3, 4), _ROWS),
    op("GatherND", (2, 3, 2), [[[0], [0]], [[2], [-1]]], batch_dims=1),
    op("Compress", (3, 2), [True, False, True], axis=0),
    *(op("ScatterElements", (3, 3), _ROWS, (2, 3), reduction=how) for how in ("none", "add", "mul", "max", "min")),
    *(op("ScatterND", (3, 2), _PLACES, (3, 2), reduction=how) for how in ("none", "add", "mul", "max")),
    op("ScatterND", (3, 4), _PLACES, _ZEROS[:3], reduction="mul"),
    op("ScatterND", (3, 2), _PLACES, (3, 2), reduction="mean", opset=29),
    op("TensorScatter", (2, 4, 2), (2, 2, 2), [1, 2], opset=24),
    op("OneHot", [0, 2, 5], 3, (2,)),
    op("Trilu", (2, 3, 4), 1, upper=0),
    op("ReverseSequence", (4, 2, 2), [3, 2]),
]

_IMAGE = (2, 2, 5, 6)
_WINDOWS = [
    {"strides": [2, 1], "pads": [1, 0, 1, 1]},
    {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
    {"strides": [1, 2], "auto_pad": "SAME_LOWER"},
    {"dilations": [2, 1], "strides": [3, 3]},
]
_POOLS = [*_WINDOWS, {"strides": [3, 2], "pads": [0, 1, 0, 1], "ceil_mode": 1}]
WINDOWS = [
    *(op("Conv", _IMAGE, (3, 2, 2, 3), (3,), **window) for window in _WINDOWS),
    op("Conv", (2, 4, 7), (6, 2, 3), group=2, strides=[2], dilations=[2], pads=[4, 6]),
    op("Conv", (1, 1, 3, 3, 3), (2, 1, 2, 2, 2), auto_pad="VALID"),
    *(op("ConvTranspose", (2, 2, 2, 3), (2, 3, 3, 3), (3,), **window) for window in _WINDOWS),
    op("ConvTranspose", (2, 4, 3), (4, 3, 2), group=2, strides=[3], output_padding=[2], pads=[1, 0]),
    op("ConvTranspose", (1, 1, 3, 3), (1, 2, 3, 3), strides=[3, 2], output_shape=[10, 6]),
    op("Col2Im", (2, 8, 6), [4, 4], [2, 2], strides=[2, 1], pads=[1, 0, 0, 0]),
    *(op(name, _IMAGE, kernel_shape=[2, 3], **w) for name in ("MaxPool", "AveragePool", "LpPool") for w in _POOLS),
    *(op("AveragePool", _IMAGE, kernel_shape=[3, 3], count_include_pad=1, **w) for w in (_POOLS[0], _POOLS[-1])),
    op("MaxPool", _IMAGE, kernel_shape=[2, 2], storage_order=1, outputs=2),
    op("LpPool", (1, 2, 6), kernel_shape=[3], p=3),
    op("MaxUnpool", (1, 1, 3), [[[1, 1, 3]]], kernel_shape=[2]),
    *(op(f"Global{kind}Pool", (2, 2, 3, 2)) for kind in ("Average", "Max", "Lp")),
]

_PLANE = (1, 2, 4, 5)
_TRANSFORMS = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel", "half_pixel_symmetric")
RESIZE = [
    *(op("Resize", _PLANE, None, f32(1, 1, 1.7, 0.7), mode=mode) for mode in ("nearest", "linear", "cubic")),
    *(
        op("Resize", _PLANE, None, None, [1, 2, 7, 3], mode="linear", coordinate_transformation_mode=transform)
        for transform in _TRANSFORMS
    ),
    op("Resize", _PLANE, None, Fed(np.float32([1, 1, 1.1, 2])), mode="linear"),
    op("Resize", _PLANE, None, None, [2, 3], axes=[2, 3], mode="cubic", antialias=1),
    op("Resize", _PLANE, None, None, [7, 7], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"),
    op(
        "Resize",
        *(_PLANE, f32(0, 0, 0.2, 0.3, 1, 1, 1.3, 0.8), None, [1, 2, 5, 3]),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=2.0,
    ),
]

_STATISTICS = ((3,), (3,), (3,), between(0.5, 2, 3))
NORMALIZATION = [
    op("BatchNormalization", (2, 3, 4), *_STATISTICS),
    op("BatchNormalization", (4, 3), *_STATISTICS, training_mode=1, outputs=3),
    op("InstanceNormalization", (2, 3, 2, 2), (3,), (3,)),
    op("GroupNormalization", (2, 4, 3), (4,), (4,), num_groups=2),
    op("LayerNormalization", (2, 3, 4), (4,), (4,)),
    op("LayerNormalization", (2, 3, 4), (3, 4), axis=1),
    op("RMSNormalization", (2, 3, 4), (3, 4), axis=-2, opset=23),
    op("MeanVarianceNormalization", (2, 2, 3, 2)),
    *(op("LpNormalization", (3, 4), p=p) for p in (1, 2)),
    *(op("LRN", (2, 4, 2, 2), size=size, alpha=0.5) for size in (3, 4)),
]


def _recurrent(op_type, direction="forward", lengths=None, layout=0, full=True, **attributes):
    gates, count = {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type], 1 + (direction == "bidirectional")
    x, state = ((3, 4, 2), (3, count, 2)) if layout else ((4, 3, 2), (count, 3, 2))
    extra = [state, state, (count, 6)] if op_type == "LSTM" else [state]
    optional = [(count, 4 * gates), lengths and Fed(i32(*lengths)), *extra] if full else []
    settings = {"direction": direction, "layout": layout, "hidden_size": 2, "outputs": 2 + (op_type == "LSTM")}
    return op(op_type, x, (count, 2 * gates, 2), (count, 2 * gates, 2), *optional, **settings | attributes)


RECURRENT = [
    *(_recurrent(name, full=False, outputs=1) for name in ("RNN", "GRU", "LSTM")),
    *(_recurrent(name, "bidirectional", [4, 2, 0], order=1) for name in ("RNN", "GRU", "LSTM")),
    _recurrent("GRU", "reverse", linear_before_reset=1, order=1),
    _recurrent("LSTM", "bidirectional", layout=1, order=1),
    _recurrent("LSTM", input_forget=1, clip=0.8, order=1),
    _recurrent("RNN", activations=["ScaledTanh"], activation_alpha=[1.5], activation_beta=[0.5]),
    _recurrent("GRU", activations=["HardSigmoid", "Elu"], activation_alpha=[0.3, 0.5], activation_beta=[0.4], order=1),
]

# The bodies of these compute in float32, as the operators are not defined for float64.
_NARROW = {"opset": 27, "order": 1, "tolerance": 1e-4}
_GROUPED = {"num_heads": 2, "kv_num_heads": 1, "outputs": 3, "domain": MS}
_HEADS = (2, 2, 3, 2)
FUNCTION_BODIES = [
    op("Attention", _HEADS, _HEADS, _HEADS, is_causal=1, opset=23),
    op("Attention", (2, 3, 8), (2, 4, 4), (2, 4, 4), (3, 4), q_num_heads=4, kv_num_heads=2, softcap=2.0, opset=23),
    op("Attention", _HEADS, _HEADS, _HEADS, None, _HEADS, _HEADS, outputs=4, scale=0.3, opset=24),
    op("Attention", _HEADS, _HEADS, _HEADS, Fed(np.tri(3, k=-1, dtype=bool)), opset=25),
    op("Attention", *[_HEADS] * 3, (3, 2), None, None, [2, 1], left_window_size=1, is_causal=1, opset=25),
    op("RotaryEmbedding", (2, 2, 3, 4), (5, 2), (5, 2), [[0, 1, 2], [4, 1, 1]], opset=23),
    op("RotaryEmbedding", (2, 3, 8), (2, 3, 2), (2, 3, 2), num_heads=2, interleaved=1, opset=23),
    *(op(name, (2, 3), (2, 3), opset=29) for name in ("GeGLU", "SwiGLU")),
    op("FlexAttention", _HEADS, _HEADS, _HEADS, domain="ai.onnx.preview", opset=26),
    op("GroupedMatMul", (3, 2), (2, 2, 4), [[0, 1], [1, 1], [1, 0]], (2, 4), opset=29),
    op("LogCumSumExp", (2, 4), axis=1, opset=29),
    op(
        "CausalConvWithState",
        (2, 3, 4),
        (3, 1, 2),
        (3,),
        (2, 3, 1),
        activation="silu",
        outputs=2,
        static=True,
        **_NARROW,
    ),
    op("LinearAttention", *[(1, 3, 4)] * 3, q_num_heads=2, kv_num_heads=2, update_rule="linear", outputs=2, **_NARROW),
]

SAMPLING = [
    *(
        op("GridSample", (2, 2, 3, 4), between(-1.5, 1.5, 2, 2, 3, 2), mode=mode, padding_mode=pad, align_corners=k)
        for mode, pad, k in (("linear", "zeros", 0), ("linear", "border", 1), ("linear", "reflection", 0))
    ),
    op("GridSample", (1, 2, 3, 4), between(-1, 1, 1, 2, 3, 2), mode="bicubic", order=1, opset=16),
    op("GridSample", (1, 2, 3, 2, 2), between(-2, 2, 1, 2, 1, 2, 3), mode="nearest", order=1),
    op("AffineGrid", (2, 2, 3), [2, 1, 3, 4]),
    op("DFT", (2, 5, 2), 4, inverse=1),
    op("DFT", (2, 5, 3, 1), 6, onesided=1, opset=17),
    *(op("DFT", (2, 3, 2), length, 1, inverse=1, onesided=1) for length in (None, 5)),
    op("DFT", (2, 3, 4, 2), None, Fed(np.array(-3)), inverse=1, onesided=1),
    op("STFT", (2, 9, 1), 2, (4,)),
    op("STFT", (1, 9, 2), 3, None, 4, onesided=0),
]


def _bytes(*shape):
    return (np.arange(np.prod(shape)) * 37).astype(np.uint8).reshape(shape)


_THREE_AXES = {"mrope_section": [1, 1, 1], "num_heads": 1, "domain": MS}
_BLOCKS = i32(0, 1)[None], i32(0)[None], i32(2), i32(2)
_HYBRID = {"outputs": 2, "static": True, "domain": MS}
_EXPERTS = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "static": True, "domain": MS}
VENDOR = [
    *(op(name, (2, 3), domain=MS) for name in ("Gelu", "QuickGelu", "FastGelu")),
    *(op(name, (2, 3), (3,), domain=MS) for name in ("BiasGelu", "FastGelu")),
    op("FusedGemm", (2, 3), (4, 3), (4,), transB=1, activation="LeakyRelu", activation_alpha=0.2, domain=MS),
    op("FusedConv", (1, 2, 4), (3, 2, 2), (3,), (1, 3, 3), activation="Clip", activation_params=[-1.0, 1.0], domain=MS),
    op("FusedMatMul", (3, 2, 4), (2, 5, 3), alpha=0.5, transA=1, transB=1, transBatchA=1, domain=MS),
    op("Attention", (2, 3, 4), (4, 12), (12,), i32(3, 2), num_heads=2, unidirectional=1, domain=MS),
    op("MultiHeadAttention", (2, 3, 4), (2, 2, 4), (2, 2, 4), (12,), num_heads=2, domain=MS),
    op("GroupQueryAttention", (1, 2, 32), *[(1, 2, 16)] * 2, *[(1, 1, 1, 16)] * 2, i32(2), i32(3), **_GROUPED),
    op("RotaryEmbedding", (2, 3, 8), [1], (5, 2), (5, 2), domain=MS),
    op("MRotaryEmbedding", (1, 2, 6), [[[0, 1]], [[2, 1]], [[3, 0]]], (4, 3), (4, 3), **_THREE_AXES),
    op("SparseAttention", (1, 2, 64), None, None, *[(1, 1, 16, 16)] * 2, *_BLOCKS, sparse_block_size=16, **_GROUPED),
    op("CausalConvWithState", (2, 3, 4), (3, 1, 2), (3,), (2, 3, 1), activation="silu", **_HYBRID),
    op("LinearAttention", *[(1, 3, 4)] * 3, (1, 2, 2, 2), *[(1, 3, 2)] * 2, q_num_heads=2, kv_num_heads=2, **_HYBRID),
    op("LinearAttentionGate", (1, 2, 3), (3,), (3,), (1, 2, 3), **_HYBRID),
    op("GatedRMSNorm", (2, 6), (3,), (2, 6), domain=MS),
    op("GatedAdd", (2, 3), (2, 3), (2, 1), domain=MS),
    op("MoE", (3, 2), (3, 4), (4, 6, 2), (4, 6), (4, 2, 3), (4, 2), **_EXPERTS),
    op("QMoE", (3, 2), (3, 4), _bytes(4, 4, 1), between(0.1, 0.2, 4, 4), None, _bytes(4, 2, 1), (4, 2), **_EXPERTS),
    op("MatMulBnb4", (2, 16), _bytes(24), (3,), K=16, N=3, block_size=16, quant_type=1, domain=MS),
    op("Inverse", normal(2, 3, 3) + 4 * np.eye(3), domain=MS),
    op("EmbedLayerNormalization", i32(1, 0, 1)[None], None, (2, 4), (3, 4), None, (4,), (4,), domain=MS),
    *(op(name, (2, 3), alpha=1.5, beta=0.5, opset=8) for name in ("Affine", "ParametricSoftplus", "ScaledTanh")),
    op("Scale", (2, 3), scale=1.5, opset=8),
    op("ImageScaler", (2, 2, 3, 3), scale=1.5, bias=[1.0, 2.0], opset=8),
    op("Crop", (1, 2, 4, 4), border=[1, 0, 1, 2], opset=8),
    op("DynamicSlice", (3, 4), [1], [3], [1], opset=8),
    *(op("MeanVarianceNormalization", (2, 2, 3, 2), normalize_variance=flag, opset=8) for flag in (0, 1)),
    op("SkipLayerNormalization", (2, 3, 4), (3, 4), (4,), (4,), (4,), domain=MS),
    op("SkipSimplifiedLayerNormalization", (2, 3, 4), (2, 3, 4), (4,), (4,), domain=MS),
    op("SimplifiedLayerNormalization", (2, 4), (4,)),
    *(op("CDist", (3, 2), (4, 2), metric=metric, domain=MS) for metric in ("euclidean", "sqeuclidean")),
    op(
        "MatMulNBits",
        *((2, 16), np.arange(24, dtype=np.uint8).reshape(3, 1, 8) * 9, Fixed(between(0.1, 1, 3))),
        **{"K": 16, "N": 3, "block_size": 16, "domain": MS},
    ),
]


def _ml(op_type, attributes, *, outputs="z", x=(3, 2), also="", **inputs):
    """The Mul makes the node give float64, as it does in an export of doubles."""
    text = f"{outputs} = ai.onnx.ml.{op_type} {attributes and f'<{attributes}>'} (x{also}) y = Mul (z, gain)"
    return graph(op_type, text, x=x, gain=Fixed(np.array(2.0)), **inputs)


_LINEAR = "coefficients = [1.0, -2.0, 0.5, 0.3], intercepts = [0.1, 0.2]"
_VECTORS = "support_vectors = [1.0, -1.0, 0.5, 0.3], coefficients = [0.7, -0.4], rho = [0.1]"
_KERNEL = 'kernel_params = [0.5, 0.2, 3.0], kernel_type = "{}"'
CLASSICAL = [
    _ml("Scaler", "offset = [1.0, 2.0], scale = [0.5, 3.0]"),
    *(_ml("Normalizer", f'norm = "{norm}"') for norm in ("L1", "L2", "MAX")),
    _ml("Imputer", "imputed_value_floats = [1.0], replaced_value_float = 9.0"),
    _ml("ArrayFeatureExtractor", "", also=", columns", columns=[1, 1, 0]),
    _ml("FeatureVectorizer", "inputdimensions = [2, 1]", also=", other", other=(3, 1), static=True),
    _ml("LinearRegressor", f"{_LINEAR}, targets = 2"),
    _ml("LinearClassifier", f'{_LINEAR}, classlabels_ints = [0, 1], post_transform = "SOFTMAX"', outputs="label, z"),
    *(_ml("SVMRegressor", f"{_VECTORS}, n_supports = 2, {_KERNEL.format(k)}") for k in ("RBF", "POLY", "SIGMOID")),
    _ml(
        "SVMClassifier",
        f"{_VECTORS}, vectors_per_class = [1, 1], classlabels_ints = [0, 1], {_KERNEL.format('RBF')}",
        outputs="label, z",
    ),
]

OLD_OPSETS = [
    *(op(name, (2, 3, 2), opset=11) for name in ("Softmax", "LogSoftmax")),
    op("Softmax", (2, 3), opset=7),
    *(op(f"Reduce{kind}", (2, 3), axes=[1], keepdims=0, opset=11) for kind in ("Sum", "Mean", "L2")),
    op("Squeeze", (2, 1, 3), axes=[1], opset=11),
    op("Unsqueeze", (2, 3), axes=[1], opset=7),
    op("Slice", (4, 5), starts=[1], ends=[3], axes=[1], opset=9),
    op("Split", (4, 2), outputs=2, opset=11),
    op("Split", (4, 2), split=[1, 3], outputs=2, opset=11),
    op("Clip", (9,), min=-0.3, opset=7),
    op("Pad", (2, 3), pads=[1, 0, 0, 2], value=1.5, opset=7),
    op("TopK", (2, 4), k=2, outputs=2, opset=9),
    op("Scatter", (3, 3), [[1, 0, 2]], (1, 3), opset=9),
    op("Dropout", (2, 3), ratio=0.4, opset=7),
    op("Gemm", (2, 3), (3, 4), (4,), opset=7),
    op("BatchNormalization", (2, 3, 2), *_STATISTICS, opset=9),
    op("BatchNormalization", (2, 3, 2), (3, 2), (3, 2), (3, 2), between(1, 2, 3, 2), spatial=0, opset=7),
    op("GroupNormalization", (2, 4, 3), (2,), (2,), num_groups=2, opset=18),
    op("LayerNormalization", (2, 3), (3,), opset=12),
    op("Upsample", _PLANE, scales=[1.0, 1.0, 2.0, 1.5], opset=7),
    op("Upsample", _PLANE, f32(1, 1, 2, 3), mode="linear", opset=9),
    op("Resize", _PLANE, f32(1, 1, 0.6, 1.5), opset=10),
    op("Resize", _PLANE, f32(), f32(), [1, 2, 3, 7], opset=11),
]

CASES = [
    *(*ELEMENTWISE, *REDUCE, *LINALG, *MOVEMENT, *INDEXING, *WINDOWS, *RESIZE, *NORMALIZATION),
    *(*RECURRENT, *FUNCTION_BODIES, *SAMPLING, *VENDOR, *CLASSICAL, *OLD_OPSETS, *CONTROL),
]
