"""MaxPool and AveragePool."""

from collections.abc import Sequence
from typing import Any

from onnxloom.compiler.formulas import (
    Expr,
    Position,
    index_value,
    neutral,
    reduced,
)
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.registry import (
    expect,
    expect_float,
    lowering,
    pointwise,
)
from onnxloom.compiler.lowering.windows import slid_over, taps_of, windows_of, within_reach
from onnxloom.opset.windows import Window


def _pooled(kind: str, x: Operand, windows: Sequence[Window], fill: float) -> Operand:
    source, counts = slid_over(x, windows, fill)
    kernel = [within_reach(*pair).kernel for pair in zip(windows, x.shape[2:], strict=True)]
    return x.builder.compute(
        (*x.shape[:2], *counts),
        lambda at: reduced(kind, kernel, lambda k: source.at([*at[:2], *taps_of(windows, at[2:], k)])),
    )


@lowering("MaxPool")
def max_pool(x: Operand, **geometry: Any) -> Operand:
    return _pooled(
        "max", x, windows_of(geometry["kernel_shape"], 1, geometry | {"pools": True}), neutral("max", x.dtype)
    )


@lowering("AveragePool")
def average_pool(x: Operand, *, count_include_pad: int = 0, **geometry: Any) -> Operand:
    windows = windows_of(geometry["kernel_shape"], 1, geometry | {"pools": True})
    expect(all(window.dilation == 1 for window in windows), "its windows are dilated")
    expect_float(x)
    sums = _pooled("add", x, windows, 0)

    def counted(places: Position) -> Expr:
        count = index_value(1)
        for window, size, place in zip(windows, x.shape[2:], places, strict=True):
            before, after = window.padding(size)
            low, high = (-before, size + after) if count_include_pad else (0, size)
            start = place * window.stride + -before
            end = index_value(start + window.kernel).apply("min", index_value(high))
            count *= (end - index_value(start).apply("max", index_value(low))).apply("max", 1)
        return count.cast(x.dtype)

    return pointwise(Expr.__truediv__, sums, x.builder.compute(sums.shape[2:], counted))
