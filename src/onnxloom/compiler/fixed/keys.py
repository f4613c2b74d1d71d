"""Turns a feature's value into its key, as `trees.splits` defines it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxloom.compiler.fixed.memory import bits_as, inlined


def key_function(real: Any) -> tuple[Any, Callable[[Any, int], Any]]:
    """The type of the keys, and a function from a value and its column's number to the key."""
    size = np.dtype(real).itemsize
    key, signed = np.dtype(f"u{size}").type, np.dtype(f"i{size}").type
    sign, top_bit = key(1 << 8 * size - 1), 8 * size - 1

    @inlined
    def key_of(value: Any, column: int) -> Any:
        # Adding zero makes -0.0 plain.
        bits = bits_as(value + real(0), signed)
        return key(-(column & 1)) if value != value else key(key(bits) ^ (key(bits >> top_bit) | sign))

    return key, key_of
