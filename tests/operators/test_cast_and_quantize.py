"""Conversions between element types, quantization and packing."""

import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxloom
from onnxloom.kernels.gguf_blocks import FORMATS
from support.draws import Draw, check_drawn_nodes, int64, run_node, run_oracle
from support.models import assert_same, run_reference, single_node

code_of = onnx.helper.np_dtype_to_tensor_dtype
CASTABLE = [
    dtype
    for dtype in map(onnx.helper.tensor_dtype_to_np_dtype, onnx.helper.get_all_tensor_dtypes())
    if dtype.kind != "c"
]


def by_reference(op_type, *inputs, **options):
    with np.errstate(all="ignore"):
        return run_reference(*single_node(op_type, inputs, **options))[0]


@pytest.mark.parametrize("source", CASTABLE, ids=str)
def test_every_type_casts_to_every_other(source):
    def ones(shape, dtype):
        return np.full(shape, "1", object) if dtype.kind == "O" else np.ones(shape, np.float32).astype(dtype)

    for target in CASTABLE:
        shape = [(), (0,), (2, 1)][(code_of(source) + code_of(target)) % 3]
        assert_same(run_node("Cast", ones(shape, source), to=code_of(target), opset=28), ones(shape, target), 0, 0)


@pytest.mark.parametrize("target", [dtype for dtype in CASTABLE if "float" in dtype.name], ids=str)
@pytest.mark.parametrize("saturate", [0, 1])
def test_floats_round_and_saturate_as_in_the_reference(target, saturate):
    x = np.exp2(np.random.default_rng(0).uniform(-20, 20, 500)).astype(np.float32)
    x = x if "e8m0" in target.name else np.concatenate([x, -x, np.float32([0, np.inf, -np.inf])])
    for mode in ("up", "down", "nearest"):
        options = {"to": code_of(target), "saturate": saturate, "round_mode": mode, "opset": 28}
        assert_same(run_node("Cast", x, **options), by_reference("Cast", x, **options), 0, 0)


def test_float64_is_rounded_once():
    just_above_a_tie = np.float64(1 + 2**-8 + 2**-40)
    assert run_node("Cast", just_above_a_tie, to=TensorProto.BFLOAT16) == 1 + 2**-7


def test_text():
    texts = np.array(["1e-5", "+INF", "-inf", "NaN", "100.5"], object)
    assert_same(run_node("Cast", texts, to=TensorProto.DOUBLE), np.array([1e-5, np.inf, -np.inf, np.nan, 100.5]), 0, 0)
    digits = np.array([str(2**62 + 1), "-3", "100.5"], object)
    assert run_node("Cast", digits, to=TensorProto.INT64).tolist() == [2**62 + 1, -3, 100]
    floats = np.float32([0.1, 2, 1e-5, -np.inf, np.nan])
    assert run_node("Cast", floats, to=TensorProto.STRING).tolist() == ["0.1", "2", "0.00001", "-INF", "NaN"]
    assert run_node("Cast", np.float64(1 / 3), to=TensorProto.STRING) == repr(1 / 3)


def test_integers_wrap_and_bits_are_kept():
    assert run_node("Cast", int64([9, -9, 2**40 + 1]), to=TensorProto.INT4).astype(int).tolist() == [-7, 7, 1]
    assert run_node("BitCast", np.array([-1], ml_dtypes.int4), to=TensorProto.UINT4, opset=26).astype(int) == [15]


def parameters_for(draw, shape):
    """The shape of a scale, and the attributes that go with it."""
    axis, block = draw.between(-len(shape), len(shape) - 1), draw.between(1, 3)
    blocked = tuple(-(-size // block) if index == axis % len(shape) else size for index, size in enumerate(shape))
    kinds = [((), {}), ((shape[axis],), {"axis": axis}), (blocked, {"axis": axis, "block_size": block})]
    return draw.choice(kinds[: 1 + (draw.opset >= 13) + (draw.opset >= 21)])


@pytest.mark.parametrize("op_type", ["QuantizeLinear", "DequantizeLinear"])
def test_linear_quantization(op_type):
    for number in range(80):
        draw = Draw(op_type, number)
        shape, small = draw.shape(2, empty=False), draw.dtype(2)
        sizes, attributes = parameters_for(draw, shape)
        zero = np.zeros(sizes, small) if "float" in small.name or small == np.int32 else draw.tensor(sizes, small)
        x = draw.tensor(shape, np.float32 if op_type == "QuantizeLinear" else small, -6, 6)
        inputs, options = draw.node(x, draw.tensor(sizes, np.float32, 0.01, 1), zero, **attributes)
        assert_same([run_node(op_type, *inputs, **options)], run_oracle(op_type, inputs, options), 1e-6, 0)


def test_quantization_saturates_at_infinity_and_rounds_ties_to_even():
    x = np.float32([np.inf, -np.inf, 1e30, 0.5, 1.5, 2.5])
    assert run_node("QuantizeLinear", x, np.float32(1), np.int8(1)).tolist() == [127, -128, 127, 1, 3, 3]


def dynamic(draw):
    return draw.node(draw.tensor(draw.shape(), np.float32, draw.choice([-5, 1]), 3), n_outputs=3)


def integer_product(draw):
    batch, m, n, k = draw.shape(0, 1, empty=False), draw.between(1, 3), draw.between(1, 3), draw.choice([3, 300])
    a, b = draw.tensor((*batch, m, k), np.uint8, 0, 255), draw.tensor((k, n), np.uint8, 0, 255)
    columns = draw.choice([(), (n,)])
    a_zero, b_zero = draw.tensor((), np.uint8, 100, 150), draw.tensor(columns, np.uint8, 100, 150)
    if draw.op_type == "MatMulInteger":
        return draw.node(a, b, a_zero, b_zero)
    a_scale, b_scale, y_scale = (draw.tensor(shape, np.float32, 0.01, 0.05) for shape in ((), columns, ()))
    return draw.node(a, a_scale, a_zero, b, b_scale, b_zero, np.asarray(y_scale * k), a_zero)


DRAWN = {"DynamicQuantizeLinear": dynamic, "MatMulInteger": integer_product, "QLinearMatMul": integer_product}


@pytest.mark.parametrize("op_type", DRAWN)
def test_operator_with_its_own_draw(op_type):
    check_drawn_nodes(op_type, DRAWN[op_type])


@pytest.mark.parametrize("depth", [258, 259, 40_000])
def test_integer_products_are_exact_and_wrap_in_32_bits(depth):
    a, b, rows = np.full((2, depth), 255, np.uint8), np.full((depth, 2), 255, np.uint8), np.uint8([0, 7])
    want = (a.astype(np.int64) - rows[:, None]) @ b
    assert_same(run_node("MatMulInteger", a, b, rows), want.astype(np.int32))


def test_pack_agrees_with_the_reference_and_unpack_undoes_it():
    for number in range(60):
        draw = Draw("Pack", number)
        bits, (radix, group) = draw.between(1, 8), draw.choice([(3, 5), (5, 3), (256, 2), (7, 22), (2, 62), (256, 7)])
        radix, layout = draw.choice([(2**bits, {"bits": bits}), (radix, {"radix": radix, "group_size": group})])
        x = draw.tensor([size**2 for size in draw.shape(1, 2)], np.uint8, 0, radix - 1)
        layout |= {"axis": draw.axis(x.ndim), "opset": 29}
        word = draw.choice([TensorProto.UINT8, TensorProto.UINT32])
        packed = run_node("Pack", x, output_type=word, **layout)
        assert_same(packed, by_reference("Pack", x, output_type=word, **layout))
        assert_same(run_node("Unpack", packed, int64(x.shape[layout["axis"]]), **layout), x)


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_format_decodes_as_in_the_reference(name):
    layout, blocks = FORMATS[name], 256 if "fp4" in name else 8
    data = np.random.default_rng(0).integers(0, 256, (blocks, layout.size), np.uint8)
    data[:, 0] = np.arange(blocks)
    options = {"format": name, "shape": [blocks // 2, 2 * layout.elements], "opset": 29}
    want = by_reference("DequantizePacked", data.ravel(), **options)
    assert_same(run_node("DequantizePacked", data.ravel(), **options), want, 0, 0)


def test_codebook_format_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(onnxloom.RunError, match=r"onnxloom\[gguf\]"):
        run_node("DequantizePacked", np.zeros(50, np.uint8), format="gguf:iq1_s", shape=[256], opset=29)
