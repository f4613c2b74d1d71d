"""MurmurHash3, in its 32-bit form for x86. Keys of one length are hashed together."""

import numpy as np

from onnxloom.graph.model import MICROSOFT
from onnxloom.kernels.registry import kernel
from onnxloom.values import STRING, Tensor, encode_text

# The published constants of the hash.
WORD_FACTORS, STEP = (0xCC9E2D51, 0x1B873593), 0xE6546B64
FINAL_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))


def _rotated(words: Tensor, bits: int) -> Tensor:
    return words << bits | words >> (32 - bits)


def _hashes(keys: Tensor, seed: int) -> Tensor:
    """Of each row of a matrix of bytes."""
    count, length = keys.shape
    words = np.pad(keys, [(0, 0), (0, -length % 4)]).view("<u4")
    state = np.full(count, seed % 2**32, np.uint32)
    for number, word in enumerate((_rotated(words * WORD_FACTORS[0], 15) * WORD_FACTORS[1]).T):
        state ^= word
        if number < length // 4:
            state = _rotated(state, 13) * 5 + STEP
    state ^= length
    for shift, factor in FINAL_ROUNDS:
        state = (state ^ state >> shift) * factor
    return state


@kernel("MurmurHash3", domain=MICROSOFT)
def murmur_hash(x: Tensor, *, positive: int, seed: int) -> Tensor:
    if x.dtype == STRING:
        keys = np.array([*map(encode_text, x.ravel().tolist())], object)
        lengths, hashes = np.fromiter(map(len, keys), np.int64, x.size), np.empty(x.size, np.uint32)
        for length in np.unique(lengths):
            group = keys[chosen := lengths == length]
            hashes[chosen] = _hashes(np.frombuffer(b"".join(group), np.uint8).reshape(len(group), length), seed)
    elif x.dtype.kind in "iuf" and x.itemsize >= 4:
        hashes = _hashes(np.ascontiguousarray(x).view(np.uint8).reshape(x.size, x.itemsize), seed)
    else:
        raise ValueError("it takes strings, or numbers of 32 or 64 bits")
    return hashes.view(np.uint32 if positive else np.int32).reshape(x.shape)
