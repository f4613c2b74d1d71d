"""Fourier transforms, and the windows and filter banks that go with them."""

from onnxloom.dims import Size
from onnxloom.graph.element_types import dtype_of
from onnxloom.opset.axes import positive_axis
from onnxloom.shapes.context import Context
from onnxloom.shapes.layout import dims_of, known
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("DFT")
def dft(
    x: ShapeResult,
    dft_length: ShapeResult | None = None,
    axis: ShapeResult | int | None = None,
    *,
    inverse: int,
    onesided: int,
    context: Context,
) -> ShapeResult:
    context.one_of(x.dims[-1], (1,) if onesided and not inverse else (1, 2))
    parts = 1 if inverse and onesided else 2
    along = axis.scalar if isinstance(axis, ShapeResult) else -2 if axis is None else axis
    shape: list[Size | None] = list(x.dims[:-1])
    if not isinstance(along, int):
        if x.rank > 2:
            return x.like([None] * len(shape) + [parts] if dft_length or onesided else [*shape, parts])
        along = 0
    along = positive_axis(along, x.rank)
    size = x.dims[along]
    length = known(dft_length.scalar) if dft_length else 2 * (size - 1) if inverse and onesided else size
    context.at_most(1, length)
    shape[along] = length // 2 + 1 if onesided and not inverse else length
    return x.like((*shape, parts))


@rule("STFT")
def stft(
    signal: ShapeResult,
    frame_step: ShapeResult,
    window: ShapeResult | None = None,
    frame_length: ShapeResult | None = None,
    *,
    onesided: int,
    context: Context,
) -> ShapeResult:
    batch, samples, parts = (*signal.dims, 1) if signal.rank == 2 else dims_of(signal, 3)
    context.one_of(parts, (1,) if onesided else (1, 2))
    stated = [*([known(frame_length.scalar)] if frame_length else ()), *(dims_of(window, 1) if window else ())]
    length, step = context.equal(*stated) if stated else samples, frame_step.scalar
    context.at_most(length, samples)
    frames = 1 if length == samples else None if step is None else (samples - length) // step + 1
    return signal.like((batch, frames, length // 2 + 1 if onesided else length, 2))


@rule("HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(size: ShapeResult, *, output_datatype: int) -> ShapeResult:
    return ShapeResult.tensor(dtype_of(output_datatype), (size.scalar,))


@rule("MelWeightMatrix")
def mel_weight_matrix(
    bands: ShapeResult, dft_length: ShapeResult, *_: ShapeResult, output_datatype: int
) -> ShapeResult:
    return ShapeResult.tensor(dtype_of(output_datatype), (known(dft_length.scalar) // 2 + 1, bands.scalar))
