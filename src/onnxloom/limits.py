"""Stated limits, set above anything real."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

# Protobuf cannot parse more. Larger models keep their tensors in external data.
MAX_MODEL_BYTES = 2**31 - 1
# Protobuf itself refuses messages nested over 100 deep, and a subgraph takes three levels.
MAX_SUBGRAPH_DEPTH = 30
MAX_FUNCTION_DEPTH = 100
MAX_EXPANDED_NODES = 2_000_000
MAX_TENSOR_BYTES = 256 << 30
# Load-time folding may not add more than this to the size of its inputs.
MAX_FOLDED_BYTES = 1 << 20


def check_tensor_size(shape: Iterable[int], dtype: DTypeLike) -> tuple[int, ...]:
    """`shape` as plain integers. Raises ValueError if no tensor may be that large, or a size is negative."""
    sizes = tuple(int(size) for size in shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {list(sizes)} has a negative dimension")
    size = math.prod(sizes) * np.dtype(dtype).itemsize
    if size > MAX_TENSOR_BYTES:
        raise ValueError(
            f"a tensor of shape {list(sizes)} is too large: {size >> 30:,} GiB against a limit of "
            f"{MAX_TENSOR_BYTES >> 30} GiB"
        )
    return sizes
