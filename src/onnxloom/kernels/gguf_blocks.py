"""The GGUF block formats that DequantizePacked reads.

A decoder takes a vector of blocks, as records, and gives a row of float32 values for each.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from onnxloom.kernels.operands import chosen
from onnxloom.values import DType, Tensor

Decoder: TypeAlias = Callable[[Tensor], Tensor]

NONLINEAR_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
# Twice each float4 value, so that the scale can be halved and stay finite. Its zero has no sign.
DOUBLED_FLOAT4 = (2 * np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)).astype(np.int8)


class BlockFormat(NamedTuple):
    elements: int
    fields: DType
    decode: Decoder

    @property
    def size(self) -> int:
        return self.fields.itemsize


FORMATS: dict[str, BlockFormat] = {}


def format_for(name: str, shape: Sequence[int]) -> tuple[BlockFormat, int]:
    """The format's layout, and the bytes that a tensor of `shape` takes in it."""
    layout = chosen(FORMATS, name, "format")
    if not shape or shape[-1] % layout.elements:
        raise ValueError(f"the shape {list(shape)} must end in a multiple of {layout.elements}")
    return layout, math.prod(shape) // layout.elements * layout.size


def _format(name: str, elements: int, **fields: str) -> Callable[[Decoder], Decoder]:
    """`fields` are the block's parts in order, each as a count and a NumPy type."""

    def register(decode: Decoder) -> Decoder:
        record = np.dtype([(field, "<" + kind[-2:], (int(kind[:-2] or 1),)) for field, kind in fields.items()])
        FORMATS[f"gguf:{name}"] = BlockFormat(elements, record, decode)
        return decode

    return register


def _codes(data: Tensor, bits: int, run: int) -> Tensor:
    """Codes of `bits` bits. Each `run` of bytes gives all its lowest codes, then all the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & 2**bits - 1).reshape(len(data), -1).view(np.int8)


def _scaled(scales: Tensor, codes: Tensor) -> Tensor:
    """Each of a block's scales times an equal share of its codes."""
    shares = codes.reshape(*scales.shape, -1)
    return (scales.astype(np.float32)[..., None] * shares).reshape(codes.shape)


def _scaled_above_minima(blocks: Tensor, scales: Tensor, minima: Tensor, codes: Tensor) -> Tensor:
    lowest = np.repeat(_scaled(blocks["minimum"], minima), codes.shape[1] // minima.shape[1], 1)
    return _scaled(_scaled(blocks["scale"], scales), codes) - lowest


def _five_bit_codes(blocks: Tensor) -> Tensor:
    return _codes(blocks["low"], 4, 16) + 16 * _codes(blocks["high"], 1, 1)


@_format("q1_0", 128, scale="f2", codes="16u1")
def _q1_0(blocks: Tensor) -> Tensor:
    return _scaled(blocks["scale"], 2 * _codes(blocks["codes"], 1, 1) - 1)


@_format("q2_0", 64, scale="f2", codes="16u1")
def _q2_0(blocks: Tensor) -> Tensor:
    return _scaled(blocks["scale"], _codes(blocks["codes"], 2, 1) - 1)


@_format("q4_0", 32, scale="f2", codes="16u1")
def _q4_0(blocks: Tensor) -> Tensor:
    return _scaled(blocks["scale"], _codes(blocks["codes"], 4, 16) - 8)


@_format("q4_1", 32, scale="f2", minimum="f2", codes="16u1")
def _q4_1(blocks: Tensor) -> Tensor:
    return _scaled(blocks["scale"], _codes(blocks["codes"], 4, 16)) + blocks["minimum"]


@_format("q5_0", 32, scale="f2", high="4u1", low="16u1")
def _q5_0(blocks: Tensor) -> Tensor:
    return _scaled(blocks["scale"], _five_bit_codes(blocks) - 16)


@_format("q5_1", 32, scale="f2", minimum="f2", high="4u1", low="16u1")
def _q5_1(blocks: Tensor) -> Tensor:
    return _scaled(blocks["scale"], _five_bit_codes(blocks)) + blocks["minimum"]


@_format("q8_0", 32, scale="f2", codes="32i1")
@_format("q8_1", 32, scale="f2", total="f2", codes="32i1")
@_format("q8_k", 256, scale="f4", codes="256i1", totals="16i2")
def _q8(blocks: Tensor) -> Tensor:
    return _scaled(blocks["scale"], blocks["codes"])


@_format("q2_k", 256, groups="16u1", codes="64u1", scale="f2", minimum="f2")
def _q2_k(blocks: Tensor) -> Tensor:
    return _scaled_above_minima(blocks, blocks["groups"] & 15, blocks["groups"] >> 4, _codes(blocks["codes"], 2, 32))


@_format("q3_k", 256, high="32u1", low="64u1", groups_low="8u1", groups_high="4u1", scale="f2")
def _q3_k(blocks: Tensor) -> Tensor:
    scales = _codes(blocks["groups_low"], 4, 8) + 16 * _codes(blocks["groups_high"], 2, 4) - 32
    codes = _codes(blocks["low"], 2, 32) + 4 * _codes(blocks["high"], 1, 32) - 4
    return _scaled(_scaled(blocks["scale"], scales), codes)


@_format("q4_k", 256, scale="f2", minimum="f2", scales="4u1", minima="4u1", later="4u1", low="128u1")
@_format("q5_k", 256, scale="f2", minimum="f2", scales="4u1", minima="4u1", later="4u1", high="32u1", low="128u1")
def _q4_k_and_q5_k(blocks: Tensor) -> Tensor:
    # The last four groups keep their top two bits in the spare bits of the first four.
    scales, minima = (
        np.hstack([first & 63, nibbles + 16 * (first >> 6)])
        for first, nibbles in ((blocks["scales"], blocks["later"] & 15), (blocks["minima"], blocks["later"] >> 4))
    )
    fifth_bits = _codes(blocks["high"], 1, 32) if "high" in (blocks.dtype.names or ()) else 0
    return _scaled_above_minima(blocks, scales, minima, _codes(blocks["low"], 4, 32) + 16 * fifth_bits)


@_format("q6_k", 256, low="128u1", high="64u1", groups="16i1", scale="f2")
def _q6_k(blocks: Tensor) -> Tensor:
    codes = _codes(blocks["low"], 4, 64) + 16 * _codes(blocks["high"], 2, 32) - 32
    return _scaled(_scaled(blocks["scale"], blocks["groups"]), codes)


@_format("iq4_nl", 32, scale="f2", codes="16u1")
def _iq4_nl(blocks: Tensor) -> Tensor:
    return _scaled(blocks["scale"], NONLINEAR_LEVELS[_codes(blocks["codes"], 4, 16)])


@_format("iq4_xs", 256, scale="f2", groups_high="2u1", groups_low="4u1", codes="128u1")
def _iq4_xs(blocks: Tensor) -> Tensor:
    scales = _codes(blocks["groups_low"], 4, 1) + 16 * _codes(blocks["groups_high"], 2, 1) - 32
    return _scaled(_scaled(blocks["scale"], scales), NONLINEAR_LEVELS[_codes(blocks["codes"], 4, 16)])


def _ternary_digits(data: Tensor, count: int) -> Tensor:
    """A byte is a fraction of 256 in base 3. Multiplying by 3 drops its first digit."""
    shifted = data[:, None, :] * 3 ** np.arange(count, dtype=np.uint8)[:, None]
    return (shifted.astype(np.int16) * 3 // 256).reshape(len(data), -1)


@_format("tq1_0", 256, first="32u1", second="16u1", last="4u1", scale="f2")
def _tq1_0(blocks: Tensor) -> Tensor:
    parts = [_ternary_digits(blocks[part], count) for part, count in (("first", 5), ("second", 5), ("last", 4))]
    return _scaled(blocks["scale"], np.hstack(parts) - 1)


@_format("tq2_0", 256, codes="64u1", scale="f2")
def _tq2_0(blocks: Tensor) -> Tensor:
    return _scaled(blocks["scale"], _codes(blocks["codes"], 2, 32) - 1)


@_format("mxfp4", 32, exponent="u1", codes="16u1")
def _mxfp4(blocks: Tensor) -> Tensor:
    return _scaled(2.0 ** (blocks["exponent"] - 128.0), DOUBLED_FLOAT4[_codes(blocks["codes"], 4, 16)])


def unsigned_float8(stored: Tensor) -> Tensor:
    """With no sign and no NaN: 0x7F means zero, and 0xFF the next value after the largest."""
    sizes = (stored & 0x7F).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return np.select([stored == 0x7F, stored == 0xFF], [0, 480], sizes)


@_format("nvfp4", 64, scales="4u1", codes="32u1")
def _nvfp4(blocks: Tensor) -> Tensor:
    return _scaled(unsigned_float8(blocks["scales"]) / 2, DOUBLED_FLOAT4[_codes(blocks["codes"], 4, 8)])


def _add_codebook_format(name: str, size: int) -> None:
    """These formats index tables of thousands of vectors, which their authors publish in the gguf package."""

    @_format(name, 256, data=f"{size}u1")
    def decode(blocks: Tensor) -> Tensor:
        try:
            import gguf
        except ImportError:
            raise ValueError(f"the format gguf:{name} needs its codebook: pip install 'onnxloom[gguf]'") from None
        return gguf.dequantize(blocks["data"], gguf.GGMLQuantizationType[name.upper()])


_CODEBOOK_SIZES = {"iq1_s": 50, "iq1_m": 56, "iq2_xxs": 66, "iq2_xs": 74, "iq2_s": 82, "iq3_xxs": 98, "iq3_s": 110}
for _name, _size in _CODEBOOK_SIZES.items():
    _add_codebook_format(_name, _size)
