"""Fourier transforms, and the windows and filter banks that go with them."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxloom.graph.element_types import dtype_of
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widened
from onnxloom.limits import check_tensor_size
from onnxloom.opset.axes import positive_axis
from onnxloom.values import Tensor, single


def _as_numbers(x: Tensor) -> Tensor:
    """Real or complex numbers, from their parts on the last axis."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError("the last axis must hold a real part, or a real and an imaginary part")
    parts = np.ascontiguousarray(x, like=x)
    return (parts.view(np.result_type(x.dtype, np.complex64)) if x.shape[-1] == 2 else parts)[..., 0]


def _as_parts(numbers: Tensor, like: Tensor) -> Tensor:
    parts = [numbers.real, numbers.imag] if numbers.dtype.kind == "c" else [numbers]
    return np.stack(parts, axis=-1, dtype=like.dtype)


def _forward(numbers: Tensor, length: int, axis: int, onesided: int) -> Tensor:
    if onesided and numbers.dtype.kind == "c":
        raise ValueError("a complex signal has no one-sided spectrum")
    return (np.fft.rfft if onesided else np.fft.fft)(numbers, length, axis)


@kernel("DFT")
@widened
def dft(
    x: Tensor, dft_length: Tensor | None = None, axis: Tensor | int | None = None, *, inverse: int, onesided: int
) -> Tensor:
    numbers = _as_numbers(x)
    along = positive_axis(-2 if axis is None else single(axis, "axis"), x.ndim)
    if along == numbers.ndim:
        raise ValueError("the last axis holds the parts of a number, and cannot be transformed")
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    length = natural if dft_length is None else single(dft_length, "length")
    if length < 1:
        raise ValueError(f"the transform's length must be positive, not {length}")
    check_tensor_size((*x.shape[:along], length, *x.shape[along + 1 :]), np.complex128)
    if inverse:
        return _as_parts((np.fft.irfft if onesided else np.fft.ifft)(numbers, length, along), x)
    return _as_parts(_forward(numbers, length, along, onesided), x)


@kernel("STFT")
@widened
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    # PyTorch exports a real signal without its last axis.
    parts = signal[..., None] if signal.ndim == 2 else signal
    # A float32 transform rounds small bins to exactly 0, and vocoders divide by them.
    numbers = _as_numbers(parts.astype(np.float64, copy=False))
    if numbers.ndim != 2:
        raise ValueError("the signal must have rank 3")
    natural = numbers.shape[1] if window is None else len(window)
    step, length = single(frame_step, "step"), natural if frame_length is None else single(frame_length, "length")
    if step < 1 or not 0 < length <= numbers.shape[1]:
        raise ValueError(f"frames of length {length} and step {step} do not fit a signal of {numbers.shape[1]}")
    if window is not None and window.shape != (length,):
        raise ValueError(f"the window must have the frames' length, {length}")
    frames = sliding_window_view(numbers, length, 1)[:, ::step]
    return _as_parts(_forward(frames if window is None else frames * window, length, 2, onesided), signal)


def _cosine_window(size: Tensor, coefficients: Sequence[float], periodic: int, datatype: int) -> Tensor:
    (length,) = check_tensor_size([single(size, "size")], np.float64)
    # A symmetric window of one point is all centre.
    angles = np.linspace(0, 2 * np.pi, length, endpoint=not periodic) + (np.pi if length == 1 and not periodic else 0)
    terms = [coefficient * np.cos(order * angles) for order, coefficient in enumerate(coefficients)]
    return np.sum(terms, axis=0).astype(dtype_of(datatype))


@kernel("HannWindow")
def hann_window(size: Tensor, *, periodic: int, output_datatype: int) -> Tensor:
    return _cosine_window(size, (0.5, -0.5), periodic, output_datatype)


@kernel("HammingWindow")
def hamming_window(
    size: Tensor, *, periodic: int, output_datatype: int, alpha: float = 25 / 46, beta: float = 21 / 46
) -> Tensor:
    return _cosine_window(size, (alpha, -beta), periodic, output_datatype)


@kernel("BlackmanWindow")
def blackman_window(size: Tensor, *, periodic: int, output_datatype: int) -> Tensor:
    return _cosine_window(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@kernel("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Tensor, dft_length: Tensor, sample_rate: Tensor, lower: Tensor, upper: Tensor, *, output_datatype: int
) -> Tensor:
    bands, length, rate = single(num_mel_bins, "band count"), single(dft_length, "length"), single(sample_rate, "rate")
    bins, _ = check_tensor_size((length // 2 + 1, bands), np.float64)
    hertz = np.array([single(lower, "lower edge"), single(upper, "upper edge")], np.float64)
    if rate < 1 or not 0 <= hertz[0] <= hertz[1] or hertz[1] * (length + 1) // rate > bins:
        raise ValueError(f"the edges {hertz.tolist()} must rise, and lie between 0 and half the sample rate")
    lowest, highest = 2595 * np.log10(1 + hertz / 700)
    mels = np.linspace(lowest, highest, bands + 2, endpoint=False)
    # Triangles stand on whole bins. Adding the lower edge back keeps rounding from moving it down by one.
    frequencies = hertz[0] + 700 * (10 ** (mels / 2595) - 10 ** (mels[:1] / 2595))
    edges = (length + 1) * frequencies // rate
    left, peak, right, index = edges[:-2], edges[1:-1], edges[2:], np.arange(bins)[:, None]
    slopes = np.where(index < peak, (index - left) / (peak - left), (right - index) / (right - peak))
    return np.where(index == peak, 1, np.maximum(slopes, 0)).astype(dtype_of(output_datatype))
