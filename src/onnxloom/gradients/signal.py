"""Fourier transforms. The transpose of one is the other, up to a factor."""

from onnxloom.gradients.registry import expansion, rule
from onnxloom.gradients.values import Var, arange, where
from onnxloom.opset.axes import positive_axis


def _resized(x: Var, axis: int, length: Var) -> Var:
    """`x` cut or filled with zeros at the end of `axis`."""
    return x.op("Pad", x.tape.vector(0, length - x.sizes([axis])), None, [axis])


@rule("DFT")
def dft(
    g: Var, y: Var, x: Var, dft_length: Var | None = None, axis: Var | None = None, *, inverse: int, onesided: int
) -> Var:
    if axis and axis.value is None:
        raise ValueError("its axis must be a constant")
    along = positive_axis(axis.value.item() if axis and axis.value is not None else -2, x.rank)
    length = (y if inverse else x).sizes([along]) if dft_length is None else dft_length.cast("int64").reshape(1)
    back = _resized(g, along, length).op(
        "DFT", None, x.tape.constant(along, "int64"), inverse=not inverse, onesided=onesided and inverse
    )
    back = back / length.cast_like(g) if inverse else back * length.cast_like(g)
    if inverse and onesided:  # Each bin but the first and the middle one stands for its mirror image too.
        bins = arange(back.size(along)).unsqueeze(*range(1, x.rank - along))
        back = where((bins * 2).op("Mod", length).equals(0), back, back * 2)
    return _resized(_resized(back, along, x.sizes([along])), -1, x.sizes([-1]))


@expansion("STFT")
def stft(signal: Var, step: Var, window: Var | None = None, frame_length: Var | None = None, *, onesided: int) -> Var:
    signal = signal.unsqueeze(2) if signal.rank == 2 else signal
    length = frame_length.cast("int64").reshape() if frame_length else window.size(0) if window else signal.size(1)
    starts = length.like(0).op("Range", signal.size(1) - length + 1, step.cast("int64").reshape())
    frames = signal.op("Gather", starts.unsqueeze(1) + arange(length), axis=1)
    return (frames * window.unsqueeze(1) if window else frames).op("DFT", onesided=onesided)
