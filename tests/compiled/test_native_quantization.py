"""Quantized arithmetic is exact, so the engines must agree to the bit."""

import numpy as np
import pytest

from support.models import parse, single_node
from support.native import check_native, kernels_of, normal


@pytest.mark.parametrize("shift", [-9, 0, 9, np.nan])
def test_dynamic_quantization_and_back(shift):
    model = parse(
        """g (float[N, 21] X) => (uint8[N, 21] q, float scale, uint8 zero, float[N, 21] Y) {
            q, scale, zero = DynamicQuantizeLinear(X)
            Y = DequantizeLinear(q, scale, zero)
        }"""
    )
    check_native(model, {"X": normal(7, 21) + np.float32(shift)}, {"X": np.zeros((2, 21), np.float32)}, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("depth", "width", "zeros"), [(4, 3, None), (7, 5, (5,)), (36, 1, ()), (132, 70, ()), (700, 19, (19,))]
)
def test_products_of_bytes(dtype, depth, width, zeros):
    rng = np.random.default_rng(depth)
    a, b = rng.integers(0, 256, (2, 9, depth), np.uint8), rng.integers(0, 256, (depth, width)).astype(dtype)
    points = [] if zeros is None else [np.uint8(201), rng.integers(0, 256, zeros).astype(dtype)]
    check_native(*single_node("MatMulInteger", [a, b, *points], constants=[1, 3] if points else [1]))


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_product_of_two_inputs_with_a_zero_point_for_each_row_and_column(dtype):
    inputs = [integers(dtype, 2, 9, 33), integers(dtype, 2, 33, 20), integers(dtype, 9), integers(dtype, 20)]
    check_native(*single_node("MatMulInteger", inputs))


@pytest.mark.parametrize(("dtype", "group", "constants"), [(np.uint8, 1, [1, 3]), (np.int8, 2, []), (np.uint8, 6, [1])])
def test_integer_convolution_pads_with_the_zero_point(dtype, group, constants):
    inputs = [integers(dtype, 2, 6, 7, 9), integers(np.int8, 18, 6 // group, 3, 3), dtype(99), integers(np.int8, 18)]
    check_native(*single_node("ConvInteger", inputs, constants=constants, group=group, pads=[1, 0, 2, 1]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_requantized_products_and_convolutions(dtype):
    scales = np.linspace(0.001, 0.002, 10, dtype=np.float32)
    first, last = [np.float32(0.1), dtype(3)], [scales, integers(np.int8, 10), np.float32(0.2), dtype(60)]
    product = [integers(dtype, 5, 24), *first, integers(np.int8, 24, 10), *last]
    check_native(*single_node("QLinearMatMul", product, constants=range(1, 8)))
    conv = [integers(dtype, 2, 4, 6, 5), *first, integers(np.int8, 10, 4, 2, 2), *last, integers(np.int32, 10)]
    check_native(*single_node("QLinearConv", conv, constants=range(1, 9), pads=[1] * 4))
    check_native(*single_node("MaxPool", conv[:1], kernel_shape=[2, 2], pads=[1] * 4))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_an_activation_of_one_byte_is_looked_up(compilations, dtype):
    text = f"""g ({np.dtype(dtype).name}[N, 37] q, float step) => (y) {{
        x = DequantizeLinear(q, step, zero) gate = Sigmoid(x)
        rounded = QuantizeLinear(gate, fine, zero) back = DequantizeLinear(rounded, fine, zero)
        swish = Mul(x, back) y = QuantizeLinear(swish, step, zero)
    }}"""
    model, q = parse(text, zero=dtype(9), fine=np.float32(1 / 97)), np.arange(7 * 37).reshape(7, 37).astype(dtype)
    check_native(model, *({"q": q, "step": np.array(step, np.float32)} for step in (0.031, 0.11)), rtol=0, atol=0)
    assert len(kernels_of(compilations[0])) == 2
