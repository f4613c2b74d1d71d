"""DequantizePacked. Each format is a formula for one element, and small tables tell which bits are its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, INT64, Expr, Index, Position, product
from onnxloom.compiler.llvm.values import INT8, INT32
from onnxloom.compiler.lowering.casts import bits_as, converted, native_type
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, expect_shape, lowering, validating
from onnxloom.kernels.gguf_blocks import DOUBLED_FLOAT4, NONLINEAR_LEVELS, BlockFormat, format_for, unsigned_float8
from onnxloom.kernels.packing import dequantize_packed
from onnxloom.values import Tensor


class _Element:
    """Reads the fields of a block for one of its elements. Each entry of a field serves an equal share of them."""

    def __init__(self, blocks: Operand, layout: BlockFormat, at: Position) -> None:
        self._blocks = blocks
        self._at = at
        self._fields: Mapping[str, Any] = layout.fields.fields or {}
        self.places = np.arange(layout.elements)

    def has(self, field: str) -> bool:
        return field in self._fields

    def own(self, table: Tensor) -> Expr:
        """From a table with an entry for each element of a block."""
        return self._blocks.builder.constant(table).at(self._at[1:])

    def byte(self, field: str, positions: Tensor | int) -> Expr:
        offsets = positions + self._fields[field][1]
        index = Index(offset=offsets) if isinstance(offsets, int) else Index.of(self.own(offsets))
        return self._blocks.at([self._at[0], index]).cast(INT32)

    def shares(self, count: int) -> Tensor:
        return self.places * count // len(self.places)

    def codes(self, field: str, bits: int = 8, run: int = 1) -> Expr:
        """Each `run` of bytes gives all its lowest codes, then all the next, and so on."""
        each = 8 // bits
        number = self.shares(self._fields[field][0].itemsize * each)
        byte = self.byte(field, number // (run * each) * run + number % run)
        return byte.apply("shr", self.own((number // run % each * bits).astype(INT32))).apply("and", 2**bits - 1)

    def signed(self, field: str) -> Expr:
        return self.codes(field).cast(INT8)

    def number(self, field: str = "scale") -> Expr:
        dtype = self._fields[field][0].base
        word = sum((self.byte(field, n).apply("shl", 8 * n) for n in range(1, dtype.itemsize)), self.byte(field, 0))
        return bits_as(word.cast(np.dtype(f"i{dtype.itemsize}")), dtype).cast(FLOAT32)

    def looked_up(self, table: Tensor, code: Expr) -> Expr:
        return self._blocks.builder.constant(table.astype(FLOAT32)).at([Index.of(code.cast(INT64))])

    def scaled(self, *factors: Expr, by: str = "scale") -> Expr:
        total = self.number(by)
        for factor in factors:
            total *= factor.cast(FLOAT32)
        return total


def _five_bits(e: _Element) -> Expr:
    return e.codes("low", 4, 16) + 16 * e.codes("high", 1)


def _q2_k(e: _Element) -> Expr:
    groups = e.codes("groups")
    return e.scaled(groups.apply("and", 15), e.codes("codes", 2, 32)) - e.scaled(groups / 16, by="minimum")


def _q3_k(e: _Element) -> Expr:
    scales = e.codes("groups_low", 4, 8) + 16 * e.codes("groups_high", 2, 4) - 32
    return e.scaled(scales, e.codes("low", 2, 32) + 4 * e.codes("high", 1, 32) - 4)


def _q4_k_and_q5_k(e: _Element) -> Expr:
    """The last four groups keep their top two bits in the spare bits of the first four."""
    group = e.shares(8)
    later = e.byte("later", group % 4)
    scales, minima = (
        e.own(group < 4).select(first.apply("and", 63), nibble + 16 * (first / 64))
        for first, nibble in (
            (e.byte("scales", group % 4), later.apply("and", 15)),
            (e.byte("minima", group % 4), later / 16),
        )
    )
    codes = e.codes("low", 4, 32) + (16 * e.codes("high", 1, 32) if e.has("high") else 0)
    return e.scaled(scales, codes) - e.scaled(minima, by="minimum")


def _iq4_xs(e: _Element) -> Expr:
    scales = e.codes("groups_low", 4) + 16 * e.codes("groups_high", 2) - 32
    return e.scaled(scales, e.looked_up(NONLINEAR_LEVELS, e.codes("codes", 4, 16)))


def _tq1_0(e: _Element) -> Expr:
    """A byte is a fraction of 256 in base 3. Multiplying by 3 drops its first digit."""
    runs = ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    pairs = [(start + n, 3**digit) for start, run, digits in runs for digit in range(digits) for n in range(run)]
    positions, powers = np.array(pairs).T
    return e.scaled((e.byte("first", positions) * e.own(powers.astype(INT32))).apply("and", 255) * 3 / 256 - 1)


def _float4(e: _Element, scales: Tensor, field: str, run: int) -> Expr:
    return e.looked_up(scales, e.codes(field)) * e.looked_up(DOUBLED_FLOAT4, e.codes("codes", 4, run))


_FORMULAS: dict[str, Callable[[_Element], Expr]] = {
    "q1_0": lambda e: e.scaled(2 * e.codes("codes", 1) - 1),
    "q2_0": lambda e: e.scaled(e.codes("codes", 2) - 1),
    "q4_0": lambda e: e.scaled(e.codes("codes", 4, 16) - 8),
    "q4_1": lambda e: e.scaled(e.codes("codes", 4, 16)) + e.number("minimum"),
    "q5_0": lambda e: e.scaled(_five_bits(e) - 16),
    "q5_1": lambda e: e.scaled(_five_bits(e)) + e.number("minimum"),
    **dict.fromkeys(("q8_0", "q8_1", "q8_k"), lambda e: e.scaled(e.signed("codes"))),
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    **dict.fromkeys(("q4_k", "q5_k"), _q4_k_and_q5_k),
    "q6_k": lambda e: e.scaled(e.signed("groups"), e.codes("low", 4, 64) + 16 * e.codes("high", 2, 32) - 32),
    "iq4_nl": lambda e: e.scaled(e.looked_up(NONLINEAR_LEVELS, e.codes("codes", 4, 16))),
    "iq4_xs": _iq4_xs,
    "tq1_0": _tq1_0,
    "tq2_0": lambda e: e.scaled(e.codes("codes", 2, 32) - 1),
    "mxfp4": lambda e: _float4(e, 2.0 ** (np.arange(256) - 128), "exponent", 16),
    "nvfp4": lambda e: _float4(e, unsigned_float8(np.arange(256, dtype=np.uint8)) / 2, "scales", 8),
}


@lowering("DequantizePacked")
def dequantize_blocks(x: Operand, *, format: str, shape: Sequence[int], output_dtype: int) -> Operand:
    builder = x.builder
    dtype = native_type(output_dtype)
    with validating():
        layout, stored = format_for(format, shape)
        if x.known.array is not None:
            return builder.constant(
                dequantize_packed(format=format, shape=shape, output_dtype=output_dtype)(x.known.array)
            )
    name = format.removeprefix("gguf:")
    expect(name in _FORMULAS, "its format has a codebook, and its data is not constant")
    expect(x.dtype == np.uint8, "its input holds no bytes")
    expect_shape(x, [stored], "input")
    count = product(shape) // layout.elements
    blocks = builder.reshape(x, (count, layout.size))
    y = builder.compute(
        (count, layout.elements), lambda at: converted(_FORMULAS[name](_Element(blocks, layout, at)), dtype)
    )
    return builder.reshape(y, shape)
