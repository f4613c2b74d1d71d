"""MurmurHash3 of numbers."""

import numpy as np

from onnxloom.compiler.formulas import Expr, literal
from onnxloom.compiler.lowering.casts import bits_as
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, lowering
from onnxloom.graph.model import MICROSOFT
from onnxloom.kernels.hashing import FINAL_ROUNDS, STEP, WORD_FACTORS

_UINT32 = np.dtype(np.uint32)


def _rotated(word: Expr, bits: int) -> Expr:
    return word.apply("shl", bits).apply("or", word.apply("shr", 32 - bits))


@lowering("MurmurHash3", domain=MICROSOFT)
def murmur_hash(x: Operand, *, positive: int, seed: int) -> Operand:
    size = x.dtype.itemsize
    expect(x.dtype.kind in "iuf" and size >= 4, "it takes no numbers of 32 or 64 bits")

    def hashed(value: Expr) -> Expr:
        bits = bits_as(value, np.dtype(f"u{size}"))
        state = literal(seed % 2**32, _UINT32)
        for shift in range(0, 8 * size, 32):
            word = _rotated(bits.apply("shr", shift).cast(_UINT32) * WORD_FACTORS[0], 15) * WORD_FACTORS[1]
            state = _rotated(state.apply("xor", word), 13) * 5 + STEP
        state = state.apply("xor", size)
        for shift, factor in FINAL_ROUNDS:
            state = state.apply("xor", state.apply("shr", shift)) * factor
        return state if positive else state.cast(np.dtype(np.int32))

    return x.map(hashed)
