"""Quantized arithmetic is exact, so the engines must agree to the bit."""

import numpy as np
import pytest

from onnxloom.compiler.targets.instructions import has_byte_products
from onnxloom.compiler.targets.target import host_target
from support.models import parse, single_node
from support.native import check_native, normal


@pytest.mark.parametrize("shift", [-9, 0, 9, np.nan])
def test_dynamic_quantization_and_back(shift):
    model = parse(
        """g (float[N, 21] X) => (uint8[N, 21] q, float scale, uint8 zero, float[N, 21] Y) {
            q, scale, zero = DynamicQuantizeLinear(X)
            Y = DequantizeLinear(q, scale, zero)
        }"""
    )
    check_native(model, {"X": normal(7, 21) + np.float32(shift)}, {"X": np.zeros((2, 21), np.float32)}, rtol=0, atol=0)


@pytest.mark.skipif(
    not has_byte_products(host_target()), reason="this processor has no instruction for sums of byte products"
)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("depth", "width", "zeros"), [(4, 3, None), (36, 1, ()), (132, 70, ()), (700, 19, (19,))])
def test_products_of_bytes(dtype, depth, width, zeros):
    rng = np.random.default_rng(depth)
    a, b = rng.integers(0, 256, (2, 9, depth), np.uint8), rng.integers(0, 256, (depth, width)).astype(dtype)
    points = [] if zeros is None else [np.uint8(201), rng.integers(0, 256, zeros).astype(dtype)]
    check_native(*single_node("MatMulInteger", [a, b, *points], constants=[1, 3] if points else [1]))
