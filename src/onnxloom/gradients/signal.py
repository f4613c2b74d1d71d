"""Fourier transforms. The transpose of one is the other, up to a factor."""

from onnxloom.composites.values import Var, arange, where
from onnxloom.gradients.registry import rule


def _size(x: Var, axes: Var) -> Var:
    return x.sizes().op("Gather", axes)


def _resized(x: Var, axes: Var, length: Var) -> Var:
    """`x` cut or filled with zeros at the end of its one axis in `axes`."""
    return x.pad(x.tape.vector(0, length - _size(x, axes)), axes)


@rule("DFT")
def dft(
    g: Var, y: Var, x: Var, dft_length: Var | None = None, axis: Var | None = None, *, inverse: int, onesided: int
) -> Var:
    axis = axis or x.tape.constant(-2, "int64")
    along, parts = axis.reshape(1), x.tape.integers([-1])
    length = _size(y if inverse else x, along) if dft_length is None else dft_length.cast("int64").reshape(1)
    back = _resized(g, along, length).op("DFT", None, axis, inverse=not inverse, onesided=onesided and inverse)
    back = back / length.cast_like(g) if inverse else back * length.cast_like(g)
    if inverse and onesided:  # Each bin but the first and the middle one stands for its mirror image too.
        shape = along.like([1] * x.rank).op("ScatterElements", along, [-1])
        bins = arange(_size(back, along).reshape()).op("Reshape", shape)
        back = where((bins * 2).op("Mod", length).equals(0), back, back * 2)
    return _resized(_resized(back, along, _size(x, along)), parts, x.sizes([-1]))
