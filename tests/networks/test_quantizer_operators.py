"""The operators that onnxruntime's quantizers write. Weights have seven bits, as it saturates sums of full bytes."""

import ml_dtypes
import numpy as np
import pytest

import onnxloom
from support.contrib import check_contrib, contrib_node, integers
from support.models import assert_same, run
from support.native import check_native, normal

BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def quantized(dtype, *shape, scale=0.031):
    return [integers(dtype, *shape), np.float32(scale), dtype(9)]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize("axis", [None, 1])
def test_quantize_and_dequantize(dtype, axis):
    shape = () if axis is None else (3,)
    parameters = [np.abs(normal(*shape)) / 50, integers(dtype, *shape)]
    check_contrib("QuantizeLinear", [normal(2, 3, 4), *parameters], axis=axis)
    check_contrib("DequantizeLinear", [integers(dtype, 2, 3, 4), *parameters], axis=axis)


@BYTES
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_arithmetic(op_type, dtype):
    inputs = [*quantized(dtype, 2, 3, 20), *quantized(dtype, 3, 1, scale=0.0173)]
    check_contrib(op_type, [*inputs, *quantized(dtype, scale=0.0713)[1:]], free=1, steps=1)


@BYTES
@pytest.mark.parametrize(
    ("op_type", "scale", "options"),
    [
        ("QLinearLeakyRelu", 0.027, {"alpha": 0.3}),
        ("QLinearSigmoid", 1 / 256, {}),
        ("QLinearSoftmax", 1 / 256, {"attributes": {"opset": 13}, "axis": 1}),
        ("QLinearSoftmax", 1 / 256, {"attributes": {"opset": 11}, "axis": 2}),
        ("QLinearGlobalAveragePool", 0.0213, {}),
        ("QLinearGlobalAveragePool", 0.0213, {"channels_last": 1}),
        ("QLinearAveragePool", 0.0213, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": 1}),
        ("QLinearAveragePool", 0.0213, {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "channels_last": 1}),
    ],
)
def test_functions_of_one_tensor(op_type, scale, options, dtype):
    inputs = [*quantized(dtype, 2, 5, 7, 6), np.float32(scale), dtype(np.iinfo(dtype).min + 5)]
    check_contrib(op_type, inputs, steps=1, constants=range(1, 5), **options)


@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_shape": [3], "strides": [2]},
        {"kernel_shape": [3], "strides": [2], "auto_pad": "VALID"},
        {"kernel_shape": [3], "strides": [2], "auto_pad": "SAME_LOWER"},
        {"kernel_shape": [2], "strides": [5], "pads": [1, 1]},
        {"kernel_shape": [3, 4], "strides": [2, 3], "pads": [1, 0, 1, 1], "channels_last": 1},
        {"kernel_shape": [3, 2, 3], "strides": [2, 3, 4]},
    ],
    ids=str,
)
def test_an_average_that_overhangs(geometry, count_include_pad):
    inputs = [*quantized(np.uint8, 2, 6, *[6] * len(geometry["kernel_shape"])), np.float32(0.0213), np.uint8(5)]
    options = {"ceil_mode": 1, "count_include_pad": count_include_pad, **geometry}
    check_contrib("QLinearAveragePool", inputs, steps=1, constants=range(1, 5), **options)


@BYTES
def test_omitted_zero_points(dtype):
    check_contrib(
        "QLinearLeakyRelu", [integers(dtype, 3, 20), np.float32(0.031), None, np.float32(0.027), None], steps=1
    )


def test_mean():
    """onnxruntime has its schema, and no kernel."""
    inputs = [*quantized(np.uint8, 4, 9), np.float32(0.031), np.uint8(9)]
    model, feeds = contrib_node("QLinearReduceMean", inputs, axes=[1], keepdims=0)
    assert_same(check_native(model, feeds).run(None, feeds), [inputs[0].mean(1).round().astype(np.uint8)])


@BYTES
def test_where_and_concat(dtype):
    a, b, (_, *result) = (quantized(dtype, 3, n, scale=s) for n, s in ((8, 0.031), (1, 0.0173), (1, 0.0213)))
    check_contrib("QLinearWhere", [normal(3, 8) > 0, *a, *b, *result], free=1, steps=1)
    check_contrib("QLinearConcat", [*result, *a, *b, *a], steps=1, axis=-1)


@pytest.mark.parametrize("channels_last", [0, 1])
def test_convolution_and_pooling(channels_last):
    weights = [integers(np.int8, 6, 2, 3, 3, high=64), np.abs(normal(6)) / 99, np.zeros(6, np.int8)]
    inputs = [*quantized(np.uint8, 2, 4, 5, 4), *weights, np.float32(0.37), np.uint8(3), integers(np.int32, 6, high=99)]
    options = {"group": 2, "pads": [1] * 4, "channels_last": channels_last}
    check_contrib("QLinearConv", inputs, steps=1, constants=range(1, 9), **options)
    check_contrib("NhwcMaxPool", inputs[:1], kernel_shape=[2, 3], pads=[1] * 4)


@pytest.mark.parametrize("columns", [(), (5,)])
@pytest.mark.parametrize(("transposed", "rounded"), [(0, False), (1, True)])
def test_gemm(transposed, rounded, columns):
    a, b = (integers(t, *shape[:: 1 - 2 * transposed], high=64) for t, shape in ((np.uint8, (3, 8)), (np.int8, (8, 5))))
    weights = [b, np.abs(normal(*columns)) / 30, integers(np.int8, *columns, high=40), integers(np.int32, 5, high=999)]
    inputs = [a, np.float32(0.031), np.uint8(9), *weights, *([np.float32(0.0713), np.uint8(99)] if rounded else [])]
    options = {"alpha": 0.7, "transA": transposed, "transB": transposed, "constants": range(1, len(inputs))}
    check_contrib("QGemm", inputs, steps=int(rounded), **options)


@pytest.mark.parametrize("columns", [(), (24,)])
@pytest.mark.parametrize("past", [None, normal(2, 3, 2, 6, 4)])
def test_attention(columns, past):
    scales, lengths = [np.float32(0.01), np.abs(normal(*columns)) / 200], np.int32([5, 2, 4])
    inputs = [integers(np.uint8, 3, 5, 7), integers(np.int8, 7, 24, high=64), normal(24), *scales, lengths]
    inputs += [np.uint8(120), integers(np.int8, *columns, high=64), past]
    options = {"num_heads": 2, "unidirectional": int(past is not None), "n_outputs": 1 + (past is not None)}
    check_contrib("QAttention", inputs, free=0, constants=[1, 2, 4, 7], **options)


@pytest.mark.parametrize("segments", [False, True])
def test_embeddings(segments):
    tables = [integers(np.uint8, *shape) for shape in ((11, 8), (6, 8), (2, 8), (8,))]
    tables.append(tables[-1][::-1])
    scales, zeros = list(np.float32([0.01, 0.02, 0.03, 0.004, 0.005])), list(np.uint8([100, 110, 120, 7, 130]))
    ids, mask = [integers(np.int32, 3, 5, high=high) for high in (11, 2)], np.tri(3, 5, 1, np.int32)
    if not segments:
        ids[1] = tables[2] = scales[2] = zeros[2] = None
    check_contrib("QEmbedLayerNormalization", [*ids, *tables, mask, *scales, *zeros], n_outputs=2)


@pytest.mark.parametrize(
    ("direction", "columns", "full"), [("forward", (), False), ("reverse", (), True), ("bidirectional", (16,), True)]
)
def test_lstm(direction, columns, full):
    count = 1 + (direction == "bidirectional")
    weights = [integers(np.int8, count, size, 16, high=64) - 32 for size in (6, 4)]
    others = [normal(count, 32), None, normal(count, 3, 4), normal(count, 3, 4, seed=1), normal(count, 12)]
    parameters = [np.abs(normal(count, *columns)) / 50, np.zeros((count, *columns), np.int8)] * 2
    inputs = [normal(5, 3, 6), *weights, *(others if full else [None] * 5), *parameters]
    options = {"direction": direction, "hidden_size": 4, "n_outputs": 3, "constants": [1, 2, *range(8, 12)]}
    check_contrib("DynamicQuantizeLSTM", inputs, free=0, **options)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gathering_blocks_of_packed_bytes(bits, zeros):
    inputs = [integers(np.uint8, 7, 6 * bits), np.array([[6, -1, 0], [2, 2, -7]]), normal(7, 3)]
    inputs += [integers(np.uint8, 7, -(-3 * bits // 8))] * zeros
    check_contrib("GatherBlockQuantized", inputs, constants=[0, 2, 3][: 2 + zeros], bits=bits, block_size=16)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (1, 1), (-1, 1), (0, 2)])
def test_gathering_blocks_of_four_bit_numbers(gather_axis, quantize_axis, dtype):
    shape = [3, 40, 20]
    blocks = [-(-size // 16) if axis == quantize_axis else size for axis, size in enumerate(shape)]
    data, zeros = (integers(np.uint8, *sizes, high=16).astype(dtype) for sizes in (shape, blocks))
    inputs = [data, np.int32([[2, -1], [0, 1]]), normal(*blocks), zeros]
    options = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    check_contrib("GatherBlockQuantized", inputs, constants=[0, 2, 3], **options)


def test_a_block_gather_gives_zeros_for_an_index_out_of_range():
    inputs = [integers(np.uint8, 2, 16), np.array([1, 2, -3]), normal(2, 1)]
    check_contrib("GatherBlockQuantized", inputs, constants=[0, 2], bits=8, block_size=16)


def test_an_omitted_input_is_named(engine):
    with pytest.raises(onnxloom.OnnxLoomError, match="required input 'x_scale'"):
        run(*contrib_node("QLinearSigmoid", [integers(np.uint8, 3), None, None, np.float32(1)]), engine)
