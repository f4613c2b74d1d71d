"""The QLinear operators of onnxruntime's quantizer: each dequantizes, works in float32, and quantizes again."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxloom.composites.pool import global_average_pool
from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var, concat, where
from onnxloom.graph.model import MICROSOFT, Node
from onnxloom.opset.windows import make_windows


def dequantized(x: Var, scale: Var, zero: Var | None) -> Var:
    """With one scale for the whole tensor."""
    return x.op("DequantizeLinear", scale.reshape(), zero and zero.reshape())


def quantized(y: Var, scale: Var, zero: Var | None, like: Var) -> Var:
    """With no zero point, the result has the type of `like`."""
    return y.op("QuantizeLinear", scale.reshape(), zero.reshape() if zero else like.like(0))


def _channels_first(function: Callable[[Var], Var], x: Var, channels_last: int) -> Var:
    if not channels_last:
        return function(x)
    return function(x.transpose(0, x.rank - 1, *range(1, x.rank - 1))).transpose(0, *range(2, x.rank), 1)


@composite("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def as_standard(x: Var, scale: Var, zero: Var | None = None, *, axis: int | None, node: Node) -> Var:
    return x.op(node.op_type, scale, zero, axis=axis)


@composite("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def arithmetic(
    a: Var,
    a_scale: Var,
    a_zero: Var | None,
    b: Var,
    b_scale: Var,
    b_zero: Var | None,
    y_scale: Var,
    y_zero: Var | None = None,
    *,
    node: Node,
) -> Var:
    y = dequantized(a, a_scale, a_zero).op(node.op_type.removeprefix("QLinear"), dequantized(b, b_scale, b_zero))
    return quantized(y, y_scale, y_zero, a)


@composite("QLinearWhere", domain=MICROSOFT)
def choice(
    condition: Var, a: Var, a_scale: Var, a_zero: Var, b: Var, b_scale: Var, b_zero: Var, y_scale: Var, y_zero: Var
) -> Var:
    y = where(condition, dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero))
    return quantized(y, y_scale, y_zero, a)


@composite("QLinearConcat", domain=MICROSOFT)
def concatenation(y_scale: Var, y_zero: Var, *inputs: Var | None, axis: int) -> Var:
    given = [value for value in inputs if value]
    if len(inputs) % 3 or len(given) < len(inputs):
        raise ValueError("each tensor must come with a scale and a zero point")
    parts = (dequantized(*triple) for triple in zip(given[::3], given[1::3], given[2::3], strict=True))
    return concat((quantized(part, y_scale, y_zero, y_zero) for part in parts), axis)


@composite("QLinearLeakyRelu", "QLinearSigmoid", domain=MICROSOFT)
def activation(
    x: Var, x_scale: Var, x_zero: Var | None, y_scale: Var, y_zero: Var | None = None, *, node: Node, **attributes: Any
) -> Var:
    y = dequantized(x, x_scale, x_zero).op(node.op_type.removeprefix("QLinear"), **attributes)
    return quantized(y, y_scale, y_zero, x)


@composite("QLinearAveragePool", domain=MICROSOFT)
def average_pool(
    x: Var,
    x_scale: Var,
    x_zero: Var | None,
    y_scale: Var,
    y_zero: Var | None = None,
    *,
    channels_last: int,
    **attributes: Any,
) -> Var:
    """Unlike in AveragePool, the overhang of `ceil_mode` is padding like any other, with VALID too."""
    if attributes["ceil_mode"] and not attributes["auto_pad"].startswith("SAME"):
        windows = make_windows(**attributes)
        # Enough for the last window, and too little for one that would start in the padding.
        after = [min(window.after + window.stride, window.kernel) - 1 for window in windows]
        attributes |= {"auto_pad": "NOTSET", "ceil_mode": 0, "pads": [*(window.before for window in windows), *after]}
    real = dequantized(x, x_scale, x_zero)
    y = _channels_first(lambda pixels: pixels.op("AveragePool", **attributes), real, channels_last)
    return quantized(y, y_scale, y_zero, x)


@composite("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_pool(x: Var, x_scale: Var, x_zero: Var, y_scale: Var, y_zero: Var, *, channels_last: int) -> Var:
    y = _channels_first(global_average_pool, dequantized(x, x_scale, x_zero), channels_last)
    return quantized(y, y_scale, y_zero, x)


@composite("QLinearReduceMean", domain=MICROSOFT)
def mean(
    x: Var,
    x_scale: Var,
    x_zero: Var | None,
    y_scale: Var,
    y_zero: Var | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Var:
    y = dequantized(x, x_scale, x_zero).reduce("ReduceMean", axes or None, keep=bool(keepdims))
    return quantized(y, y_scale, y_zero, x)


@composite("QLinearSoftmax", domain=MICROSOFT)
def softmax(x: Var, x_scale: Var, x_zero: Var | None, y_scale: Var, y_zero: Var, *, axis: int, opset: int) -> Var:
    """`opset` is an attribute here: that of the Softmax which the node replaces."""
    real = dequantized(x, x_scale, x_zero)
    y = real.op("Softmax", axis=axis) if opset >= 13 else real.op("Flatten", axis=axis).op("Softmax").reshape_like(x)
    return quantized(y, y_scale, y_zero, x)


@composite("QLinearConv", domain=MICROSOFT)
def conv(x: Var, *others: Var | None, channels_last: int, **geometry: Any) -> Var:
    if not all(others[:7]):
        raise ValueError("only its bias may be omitted")
    return _channels_first(lambda pixels: pixels.op("QLinearConv", *others, **geometry), x, channels_last)


@composite("NhwcMaxPool", domain=MICROSOFT)
def max_pool(x: Var, **geometry: Any) -> Var:
    return _channels_first(lambda pixels: pixels.op("MaxPool", **geometry), x, channels_last=1)


def unpacked(x: Var, per_byte: int) -> Var:
    """The fields of the bytes along the last axis, lowest bits first."""
    if per_byte == 1:
        return x
    radix = 2 ** (8 // per_byte)
    fields = [(x / radix**place).op("BitwiseAnd", radix - 1).unsqueeze(-1) for place in range(per_byte)]
    return concat(fields, -1).reshape(*[0] * (x.rank - 1), x.sizes([-1]) * per_byte)
