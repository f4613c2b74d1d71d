"""Element-wise operators and activations, on drawn shapes, types and opsets."""

import math

import ml_dtypes
import numpy as np
import pytest

from support.draws import check_drawn_nodes, int64, run_node
from support.models import assert_same

UNARY = (
    "Abs Asinh Atan BitwiseNot Ceil Cos Cosh Erf Exp Expm1 Floor HardSwish Mish Neg Not Relu Round Sigmoid Sign Sin "
    "Sinh Softplus Softsign Tan Tanh"
)
DOMAINS = {"Acos": (-1, 1), "Asin": (-1, 1), "Atanh": (-0.9, 0.9), "Acosh": (1, 9), "Log1p": (-0.9, 9)}
DOMAINS |= dict.fromkeys(["Log", "Sqrt", "Reciprocal"], (0.1, 9))
BINARY = "Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual Mul Or Sub Xor"


@pytest.mark.parametrize("op_type", [*UNARY.split(), *DOMAINS])
def test_unary(op_type):
    def make(draw):
        dtype = draw.dtype()
        # The oracles compute these in float32; `test_float64_keeps_its_precision` covers float64.
        dtype = np.float32 if op_type in ("Erf", "HardSwish") else dtype
        return draw.node(draw.tensor(draw.shape(), dtype, *DOMAINS.get(op_type, (-4, 4))))

    check_drawn_nodes(op_type, make, 6)


@pytest.mark.parametrize("op_type", ["Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "Swish", "ThresholdedRelu"])
def test_activation_with_attributes(op_type):
    def make(draw):
        settings = {name: draw.choice([0.25, 1.5]) for name in ("alpha", "beta", "gamma") if draw.flag()}
        return draw.node(draw.tensor(draw.shape(), draw.dtype()), **settings)

    check_drawn_nodes(op_type, make, 10)


def operands(draw, count):
    shape, dtype = draw.shape(), draw.dtype()
    return [draw.tensor(draw.narrowed(shape) if draw.opset > 7 else shape, dtype) for _ in range(count)]


def nonzero(x):
    return np.where(x == 0, x.dtype.type(3), x)


@pytest.mark.parametrize("op_type", BINARY.split())
def test_binary(op_type):
    check_drawn_nodes(op_type, lambda draw: draw.node(*operands(draw, 2)), 12)


@pytest.mark.parametrize("op_type", ["Max", "Mean", "Min", "Sum"])
def test_variadic(op_type):
    def make(draw):
        inputs = operands(draw, draw.between(1, 4))
        # onnx.reference's Mean broadcasts to its first input only.
        return draw.node(np.broadcast_arrays(*inputs)[0].copy(), *inputs[1:])

    check_drawn_nodes(op_type, make)


def division(draw):
    a, b = operands(draw, 2)
    return draw.node(a, nonzero(b), fmod=int(draw.flag() or ("float" in a.dtype.name and draw.opset < 28)))


def power(draw):
    shape = draw.shape()
    base = draw.tensor(shape, draw.dtype(), 1, 3)
    exponent = draw.tensor(draw.narrowed(shape), draw.dtype(1) if draw.opset >= 12 else base.dtype, -2, 3)
    return draw.node(base, np.asarray(abs(exponent)) if base.dtype.kind == "i" else exponent)


def bit_shift(draw):
    shape, dtype = draw.shape(), draw.dtype()
    x, amount = draw.tensor(shape, dtype, -100, 100), draw.tensor(draw.narrowed(shape), dtype, 0, 7)
    return draw.node(x, amount, direction=draw.choice(["LEFT", "RIGHT"]))


def where(draw):
    shape, dtype = draw.shape(), draw.dtype(1)
    dtype = np.float32 if dtype.itemsize == 2 else dtype
    return draw.node(*(draw.tensor(draw.narrowed(shape), kind) for kind in (bool, dtype, dtype)))


def clip(draw):
    x = draw.tensor(draw.shape(), draw.dtype())
    bounds = {"min": draw.tensor((), x.dtype, -3, 1), "max": draw.tensor((), x.dtype, 1, 3)}
    return draw.node(x, **{name: b if draw.opset >= 11 else float(b) for name, b in bounds.items() if draw.flag()})


def prelu(draw):
    x = draw.tensor(draw.shape(), draw.dtype())
    return draw.node(x, draw.tensor(draw.narrowed(x.shape), x.dtype))


def shrink(draw):
    x = draw.tensor(draw.shape(), np.float16).astype(draw.choice([np.float16, np.float32, np.float64, np.int8]))
    return draw.node(x, bias=draw.choice([0.0, 1.0, 1.5]), lambd=1.5)


def gelu(draw):
    return draw.node(draw.tensor(draw.shape(), np.float32), approximate=draw.choice(["none", "tanh"]))


DRAWN = {"Div": division, "Mod": division, "Pow": power, "BitShift": bit_shift, "Where": where, "Clip": clip}
DRAWN |= {"PRelu": prelu, "Shrink": shrink, "Gelu": gelu}


@pytest.mark.parametrize("op_type", DRAWN)
def test_operator_with_its_own_draw(op_type):
    check_drawn_nodes(op_type, DRAWN[op_type])


@pytest.mark.parametrize(
    ("op_type", "x", "want"),
    [
        ("Erf", 0.3, math.erf(0.3)),
        ("Gelu", -9.0, -4.5 * math.erfc(9 / math.sqrt(2))),
        ("Sigmoid", -700.0, math.exp(-700)),
        ("Softplus", -700.0, math.exp(-700)),
        ("Softplus", 800.0, 800.0),
        ("HardSwish", 1.0, 2 / 3),
        ("Shrink", 0.7, 0.7),
        ("Elu", -1e-20, -1e-20),
    ],
)
def test_float64_keeps_its_precision(op_type, x, want):
    assert_same(run_node(op_type, np.float64(x)), want, 1e-12, 0)


def test_integers_above_2_to_the_53_stay_exact():
    big = 2**62 + 1
    assert run_node("Div", int64([big, -big]), int64([3, 3])).tolist() == [big // 3, -(big // 3)]
    assert run_node("Pow", int64([3, -3]), np.uint64(39)).tolist() == [3**39, -(3**39)]
    assert run_node("Shrink", int64([big, -big]), bias=1.0).tolist() == [big - 1, 1 - big]
    assert run_node("Clip", int64([big + 1]), None, np.int64(big)).tolist() == [big]


def test_negative_integer_powers_round_toward_zero():
    assert run_node("Pow", int64([1, -1, -1, 2]), int64([-3, -3, -2, -1])).tolist() == [1, -1, 1, 0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_infinities_and_nan_in_small_floats(dtype):
    x = np.array([np.inf, -np.inf, np.nan, 1], dtype)
    assert run_node("IsInf", x, detect_negative=0).tolist() == [True, False, False, False]
    assert run_node("IsInf", x, detect_positive=0).tolist() == [False, True, False, False]
    assert run_node("IsNaN", x).tolist() == [False, False, True, False]


@pytest.mark.parametrize("opset", [1, 6])
def test_old_opsets_broadcast_from_an_axis(opset):
    a, b = np.ones((3, 3, 3), np.float32), np.arange(3, dtype=np.float32)
    assert_same(run_node("Mul", a, b, opset=opset, broadcast=1, axis=1), a * b[:, None])
    assert_same(run_node("Pow", 2 * a, b, opset=opset, broadcast=1, axis=0), (2 * a) ** b[:, None, None])
    assert_same(run_node("Less", a, b, opset=opset, broadcast=1), a < b)
    assert_same(run_node("PRelu", -a, b, opset=opset), -a * b[:, None])
