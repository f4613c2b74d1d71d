"""Convolution and pooling."""

import math

import numpy as np
import pytest

import onnxloom
from onnxloom.kernels import conv
from support.draws import int64, run_node
from support.models import parse
from support.networks import check_network_nodes, reference, window_attributes


def conv_operands(draw, dtype, rank=None, **kinds):
    attributes, sizes = window_attributes(draw, rank or draw.between(1, 3), **kinds)
    group, depth, filters = (draw.between(1, 3) for _ in range(3))
    x = draw.tensor((draw.between(1, 3), group * depth, *sizes), dtype, -2, 2)
    w = draw.tensor((group * filters, depth, *attributes["kernel_shape"]), dtype, -1, 1)
    if draw.flag():
        del attributes["kernel_shape"]
    return x, w, attributes | {"group": group}


@pytest.mark.parametrize("block_bytes", [1, 700, 1 << 20])
def test_conv(block_bytes, monkeypatch):
    monkeypatch.setattr(conv, "_BLOCK_BYTES", block_bytes)

    def make(draw):
        x, w, attributes = conv_operands(draw, draw.dtype())
        return draw.node(x, w, B=draw.tensor(len(w), x.dtype) if draw.flag() else None, **attributes)

    check_network_nodes("Conv", make)


def test_conv_transpose():
    def make(draw):
        x, w, attributes = conv_operands(draw, draw.dtype())
        x = draw.tensor((len(x), len(w), *(size + 2 for size in x.shape[2:])), x.dtype, -1, 1)
        strides, dilations = attributes["strides"], attributes.get("dilations", [1] * 3)
        if "pads" in attributes and draw.flag():
            attributes["output_padding"] = [draw.between(0, stride - 1) for stride in strides]
        elif "pads" in attributes and draw.flag():
            del attributes["pads"]
            full = [
                (n - 1) * s + (k - 1) * d + 1
                for n, s, k, d in zip(x.shape[2:], strides, w.shape[2:], dilations, strict=False)
            ]
            attributes["output_shape"] = [size - draw.between(0, min(size - 1, 1)) for size in full]
        return draw.node(x, w, draw.tensor(w.shape[1] * attributes["group"], x.dtype), **attributes)

    check_network_nodes("ConvTranspose", make, 50)


def quantized_operands(draw):
    x, w, attributes = conv_operands(draw, np.uint8)
    return draw.tensor(x.shape, np.uint8, 0, 255), draw.tensor(w.shape, np.uint8, 0, 255), attributes


def test_conv_integer():
    def make(draw):
        x, w, attributes = quantized_operands(draw)
        return draw.node(x, w, *(draw.tensor((), np.uint8, 0, 255) for _ in range(draw.between(0, 2))), **attributes)

    check_network_nodes("ConvInteger", make)


def test_conv_integer_is_exact_past_the_mantissa_of_float32():
    x = np.full((1, 1001, 1), 255, np.uint8)
    w = np.full((2, 1001, 1), 255, np.uint8)
    y = run_node("ConvInteger", x, w, None, np.array([0, 2], np.uint8))
    assert y.ravel().tolist() == [1001 * 255 * 255, 1001 * 255 * 253]


def test_qlinear_conv():
    def make(draw):
        x, w, attributes = quantized_operands(draw)
        zeros = [draw.tensor((), np.uint8, 100, 150) for _ in range(3)]
        scales = [draw.tensor(shape, np.float32, 0.01, 0.05) for shape in ((), draw.choice([(), len(w)]), ())]
        bias = draw.tensor(len(w), np.int32, -999, 999)
        return draw.node(x, scales[0], zeros[0], w, scales[1], zeros[1], scales[2] * 5, zeros[2], bias, **attributes)

    check_network_nodes("QLinearConv", make)


def test_deform_conv():
    def make(draw):
        x, w, attributes = conv_operands(draw, draw.dtype(), 2, auto_pad=False)
        counts = run_node("Conv", x, w, opset=22, **attributes).shape[2:]
        offset_group = draw.choice([1, x.shape[1]])
        taps = offset_group * math.prod(w.shape[2:])
        offset, mask = (draw.tensor((len(x), taps * n, *counts), x.dtype, -2, 2) for n in (2, 1))
        return draw.node(x, w, offset, mask=mask if draw.flag() else None, offset_group=offset_group, **attributes)

    check_network_nodes("DeformConv", make, 15)


def test_deform_conv_with_no_offsets_is_conv_in_three_dimensions():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(1, 2, 3, 4, 3)), rng.normal(size=(3, 2, 2, 2, 2))
    y = run_node("DeformConv", x, w, np.zeros((1, 24, 4, 5, 4)), pads=[1] * 6)
    np.testing.assert_allclose(y, run_node("Conv", x, w, pads=[1] * 6), atol=1e-12)


def test_causal_conv_with_state():
    def make(draw):
        dtype, channels, taps = draw.dtype(), draw.between(1, 3), draw.between(1, 4)
        dilation = draw.between(1, 3) if draw.opset >= 29 else 1
        shapes = (2, channels, draw.between(1, 5)), (channels, 1, taps), channels, (2, channels, (taps - 1) * dilation)
        inputs = [draw.tensor(shape, dtype) for shape in shapes[: draw.between(2, 4)]]
        return draw.node(*inputs, dilation=dilation, activation=draw.choice(["none", "silu"]), n_outputs=2)

    check_network_nodes("CausalConvWithState", make, 15, reference)


def test_col2im():
    def make(draw):
        attributes, sizes = window_attributes(draw, draw.between(1, 3), auto_pad=False)
        block = attributes.pop("kernel_shape")
        blocks = run_node("Conv", np.ones((1, 1, *sizes)), np.ones((1, 1, *block)), **attributes).size
        columns = draw.tensor((2, draw.between(1, 2) * math.prod(block), blocks), draw.choice(["f2", "f4", "f8"]))
        return draw.node(columns, int64(sizes), int64(block), **attributes)

    check_network_nodes("Col2Im", make, 15, reference)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_pooling(op_type):
    def make(draw):
        include = draw.flag()
        attributes, sizes = window_attributes(draw, draw.between(1, 3), dilated=not include)
        x = draw.tensor((draw.between(1, 2), draw.between(1, 3), *sizes), draw.dtype())
        attributes |= {"ceil_mode": draw.flag() * ("pads" in attributes), "storage_order": draw.flag()}
        n_outputs = draw.between(1, len(draw.schema.outputs))
        return draw.node(x, count_include_pad=include, p=draw.between(1, 3), n_outputs=n_outputs, **attributes)

    check_network_nodes(op_type, make, 60)


def test_pooling_with_a_long_kernel():
    x = np.arange(100.0).reshape(1, 1, 100)
    assert run_node("AveragePool", x, kernel_shape=[40], strides=[30]).ravel().tolist() == [19.5, 49.5, 79.5]


@pytest.mark.parametrize(("dilations", "last"), [([1], 1.0), ([2], 2 / 3)])
def test_the_overhang_of_ceil_mode_counts_only_in_dilated_windows(dilations, last):
    settings = {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    assert run_node("AveragePool", np.ones((1, 1, 6)), dilations=dilations, **settings).ravel()[-1] == last


def test_max_pool_never_points_into_the_padding():
    _, indices = run_node("MaxPool", np.zeros((1, 1, 2), np.uint8), kernel_shape=[2], pads=[1, 1], n_outputs=2)
    assert indices.ravel().tolist() == [0, 0, 1]


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pooling(op_type):
    def make(draw):
        return draw.node(draw.tensor(draw.shape(3, 5, empty=False), draw.dtype()), p=draw.between(1, 3))

    check_network_nodes(op_type, make, 10)


def test_max_unpool():
    def make(draw):
        rank = draw.between(1, 3)
        x = draw.tensor((2, 2, *[draw.choice([2, 4])] * rank), draw.dtype())
        settings = {"kernel_shape": [2] * rank, "strides": [2] * rank}
        pooled = run_node("MaxPool", x, opset=22, n_outputs=2, **settings)
        return draw.node(*pooled, output_shape=x.shape if draw.flag() else None, **settings)

    check_network_nodes("MaxUnpool", make, 10)


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "expected"),
    [
        ("Conv", [(0, 2, 5), (3, 2, 2)], {}, (0, 3, 4)),
        ("Conv", [(1, 0, 5), (3, 0, 2)], {}, (1, 3, 4)),
        ("Conv", [(1, 2, 1), (3, 2, 2)], {}, (1, 3, 0)),
        ("ConvTranspose", [(0, 2, 5), (2, 3, 2)], {}, (0, 3, 6)),
        ("ConvTranspose", [(1, 2, 0), (2, 3, 2)], {}, (1, 3, 1)),
        ("MaxPool", [(0, 2, 5)], {"kernel_shape": [2]}, (0, 2, 4)),
        ("AveragePool", [(1, 2, 0)], {"kernel_shape": [2], "auto_pad": "SAME_UPPER"}, (1, 2, 0)),
        ("GlobalMaxPool", [(0, 2, 5)], {}, (0, 2, 1)),
    ],
)
def test_empty_tensors(op_type, shapes, attributes, expected):
    y = run_node(op_type, *(np.ones(shape, np.float32) for shape in shapes), **attributes)
    assert y.shape == expected and not y.any()


@pytest.mark.parametrize(
    ("shapes", "attributes", "cause"),
    [
        ([(1, 2, 5), (3, 4, 2)], {}, "2 channels"),
        ([(1, 2, 1), (3, 2, 5)], {}, "larger than the padded input"),
        ([(1, 2, 5), (3, 2, 2)], {"strides": [0]}, "strides"),
        ([(1, 2, 5), (3, 2, 2)], {"pads": [1]}, "pads"),
        ([(1, 2, 5), (3, 2, 2)], {"pads": [0, 2**50]}, "too large"),
        ([(1, 2, 5), (3, 1, 2)], {"group": 2}, "2 groups"),
    ],
)
def test_conv_names_what_is_wrong(shapes, attributes, cause):
    with pytest.raises(onnxloom.RunError, match=cause):
        run_node("Conv", *map(np.ones, shapes), **attributes)


def test_window_sizes_are_exact_formulas():
    model = parse(
        """g (float[N, C, H] x) => (same, ceiled, up) {
            same = Conv <strides = [2], pads = [1, 1]> (x, w)
            ceiled = MaxPool <kernel_shape = [2], strides = [2], ceil_mode = 1> (x)
            up = ConvTranspose <strides = [2], pads = [1, 1], output_padding = [1]> (x, w)
        }""",
        w=np.ones((3, 3, 3), np.float32),
    )
    shapes = onnxloom.infer_shapes(model)
    assert [str(shapes[name].shape[2]) for name in ("same", "ceiled", "up")] == ["(H + 1)//2", "(H + 1)//2", "2*H"]
    assert shapes.allowed("C") == {3}
