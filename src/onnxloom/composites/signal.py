"""STFT, as a DFT of each frame."""

from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var, arange


@composite("STFT")
def stft(signal: Var, step: Var, window: Var | None = None, frame_length: Var | None = None, *, onesided: int) -> Var:
    signal = signal.unsqueeze(2) if signal.rank == 2 else signal
    length = frame_length.cast("int64").reshape() if frame_length else window.size(0) if window else signal.size(1)
    starts = length.like(0).op("Range", signal.size(1) - length + 1, step.cast("int64").reshape())
    frames = signal.op("Gather", starts.unsqueeze(1) + arange(length), axis=1)
    return (frames * window.unsqueeze(1) if window else frames).op("DFT", onesided=onesided)
