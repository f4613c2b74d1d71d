"""ConvTranspose. Each phase of the stride is a plain convolution with its own share of the taps."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxloom.compiler.formulas import Expr, Index, Position, UnsupportedError, index_value, literal, reduced
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.convolution import biased
from onnxloom.compiler.lowering.padding import padded
from onnxloom.compiler.lowering.registry import Shapes, expect, expect_float, lowering, result_shape
from onnxloom.compiler.lowering.windows import windows_of
from onnxloom.opset.windows import Window, per_axis


class _Phases(NamedTuple):
    """`width` phases of one axis, from `first` on, that have the same number of taps."""

    first: int
    width: int
    taps: int


def _phases_of(window: Window) -> list[_Phases]:
    taps, longer = divmod(window.kernel, window.stride)
    return [run for run in (_Phases(0, longer, taps + 1), _Phases(longer, window.stride - longer, taps)) if run.width]


@lowering("ConvTranspose")
def conv_transpose(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    group: int,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
    shapes: Shapes,
    **geometry: Any,
) -> Operand:
    builder, weights, (channels, per_group, *kernel) = x.builder, w.known.array, w.shape
    windows, rank = windows_of(kernel, group, geometry), len(kernel)
    expect_float(x)
    expect(not output_shape, "it sets output_shape")
    expect(all(window.dilation == 1 for window in windows), "its windows are dilated")
    if weights is None:
        raise UnsupportedError("its weights are not constant")
    # With the filters last in the weights, they are last in the result too, as the next convolution wants them.
    w = builder.constant(np.moveaxis(np.ascontiguousarray(np.moveaxis(weights, 1, -1)), -1, 1))
    depth, finite = builder.equal(x.shape[1], channels) // group, np.isfinite(weights).all()
    strides, margins = [win.stride for win in windows], [(win.kernel - 1) // win.stride for win in windows]
    extras = per_axis("output_padding", output_padding, rank, 0)
    borders = [(margin, margin + -(-extra // s)) for margin, extra, s in zip(margins, extras, strides, strict=True)]
    source = padded(x, [(0, 0), (0, 0), *borders], builder.constant(np.zeros((), x.dtype)))
    counts = [size - margin for size, margin in zip(source.shape[2:], margins, strict=True)]

    def spread(runs: Sequence[_Phases], phases: Position, places: Position) -> list[Index]:
        return [p * s + phase + run.first for run, phase, p, s in zip(runs, phases, places, strides, strict=True)]

    def element(runs: Sequence[_Phases], at: Position) -> Expr:
        def term(k: Position) -> Expr:
            behind = [tap * -1 + (run.taps - 1) for tap, run in zip(k[1:], runs, strict=True)]
            pixel = [place + back * -1 for place, back in zip(at[3 + rank :], behind, strict=True)]
            channel = at[1] * depth + k[0]
            value = source.at([at[0], channel, *(i + margin for i, margin in zip(pixel, margins, strict=True))])
            value *= w.at([channel, at[2], *spread(runs, at[3 : 3 + rank], behind)])
            # The border's zeros would make NaN of a weight that is not finite.
            for index, size in () if finite else zip(map(index_value, pixel), x.shape[2:], strict=True):
                value = (index > -1).apply("and", index < index_value(size)).select(value, 0)
            return value

        taps = [run.taps for run in runs]
        return reduced("add", [depth, *taps], term) if all(taps) else literal(0, x.dtype)

    def place(runs: Sequence[_Phases], at: Position) -> Position:
        return [at[0], at[1] * per_group + at[2], *spread(runs, at[3 : 3 + rank], at[3 + rank :])]

    def piece(runs: Sequence[_Phases]) -> Operand:
        return builder.compute(
            (x.shape[0], group, per_group, *(r.width for r in runs), *counts), partial(element, runs)
        )

    whole = builder.assemble(
        (x.shape[0], group * per_group, *(count * stride for count, stride in zip(counts, strides, strict=True))),
        [(piece(runs), partial(place, runs)) for runs in itertools.product(*map(_phases_of, windows))],
    )
    crops = [0, 0, *(front for front, _ in map(Window.transposed_padding, windows, x.shape[2:], extras))]
    y = whole.view(result_shape(shapes), lambda at: [index + crop for index, crop in zip(at, crops, strict=True)])
    return biased(y, bias)
