"""Decoding and warping images."""

import io

import numpy as np

from onnxloom.kernels.interpolation import Pixels, Taps, as_index, cubic_weight, linear_taps, zero_outside
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widen, widened
from onnxloom.limits import check_tensor_size
from onnxloom.values import STRING, Tensor

# Only the specification's formats: Pillow knows others, and hands some of them to outside programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


@kernel("ImageDecoder")
def image_decoder(stream: Tensor, *, pixel_format: str) -> Tensor:
    try:
        from PIL import Image
    except ImportError:
        raise ValueError("decoding images needs Pillow: pip install 'onnxloom[images]'") from None
    if pixel_format not in _CHANNELS:
        raise ValueError(f"{pixel_format!r} is not a value of pixel_format")
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
            # Pillow would clip 16-bit grey to 255 instead of scaling it.
            deep = image.mode.startswith("I")
            shallow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if deep else image
            pixels = np.atleast_3d(np.array(shallow.convert("L" if pixel_format == "Grayscale" else "RGB")))
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from None
    except (OSError, ValueError, SyntaxError, EOFError):  # The specification asks for an empty result.
        return np.empty((0, 0, _CHANNELS[pixel_format]), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels


@kernel("AffineGrid")
@widened
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    rank = size.size - 2
    if size.ndim != 1 or rank < 1 or theta.shape != (size[0], rank, rank + 1):
        raise ValueError(f"theta does not have the shape that the size {size.tolist()} needs")
    shape = check_tensor_size((len(theta), *size[2:], rank), theta.dtype)
    ticks = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in shape[1:-1]]
    coordinates = np.meshgrid(*ticks, indexing="ij")[::-1]
    points = np.stack([*coordinates, np.ones(shape[1:-1])], axis=-1).reshape(-1, rank + 1)
    return (np.asarray(points, like=theta) @ theta.swapaxes(1, 2)).astype(theta.dtype).reshape(shape)


@kernel("GridSample")
def grid_sample(x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str) -> Tensor:
    mode, sizes = mode.removeprefix("bi"), x.shape[2:]
    if mode not in ("nearest", "linear", "cubic") or padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"the modes {mode!r} and {padding_mode!r} are not both known")
    if x.ndim < 3 or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), len(sizes)):
        raise ValueError("the grid needs the input's rank and batch, and a coordinate for each spatial axis")
    if x.dtype == STRING and mode != "nearest":
        raise ValueError("strings can only be sampled with the mode 'nearest'")
    precise = x.dtype.kind in "iub" or x.dtype in (np.float64, np.complex128)
    grid = grid.astype(np.float64) if precise else widen(grid)
    taps = [
        _axis_taps(grid[..., -1 - axis], size, mode, padding_mode if size else "zeros", align_corners)
        for axis, size in enumerate(sizes)
    ]
    image = np.arange(len(x)).reshape((-1,) + (1,) * len(sizes))
    if mode == "nearest":
        y = Pixels(x).at(image, [index for ((index, _),) in taps])
    else:
        y = Pixels(widen(x)).interpolate(image, taps)
    return np.moveaxis(y, -1, 1).astype(x.dtype, order="C")


def _axis_taps(coordinate: Tensor, size: int, mode: str, padding_mode: str, align_corners: int) -> Taps:
    position = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    # Two pixels out, every tap already reads padding. Clipping there gives an infinite coordinate finite weights.
    position = position if padding_mode == "reflection" else np.clip(position, -3, size + 2)
    if mode == "nearest":
        taps = [(as_index(np.rint(position)), position)]
    elif mode == "linear":
        taps = linear_taps(position)
    else:
        low = np.floor(position)
        taps = [(as_index(low) + step, cubic_weight(position - low - step, -0.75)) for step in range(-1, 3)]
    return [(_inside(index, size, padding_mode, align_corners), weight) for index, weight in taps]


def _inside(index: Tensor, size: int, padding_mode: str, align_corners: int) -> Tensor:
    if padding_mode == "zeros":
        return zero_outside(index, size)
    if padding_mode == "border" or size == 1:
        return np.clip(index, 0, size - 1)
    # The mirror stands on the outer pixel's centre with align_corners, and on its edge without.
    period = 2 * size - 2 if align_corners else 2 * size
    index = index % period
    return np.where(index < size, index, period - index - (not align_corners))
