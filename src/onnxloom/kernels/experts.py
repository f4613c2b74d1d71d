"""The product of each token with the matrices of its own experts."""

import numpy as np

from onnxloom.graph.model import PRIVATE
from onnxloom.kernels.block_products import unpacked
from onnxloom.kernels.linalg import wide_product
from onnxloom.kernels.registry import kernel
from onnxloom.values import Tensor


@kernel("GroupedProduct", domain=PRIVATE)
def grouped_product(
    x: Tensor, groups: Tensor, weights: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None, *, bits: int
) -> Tensor:
    """Its composite would copy a matrix for each token."""
    if len(x) != len(groups):
        raise ValueError(f"it has {len(x)} tokens, and routes for {len(groups)}")
    rows, width = np.broadcast_to(x, (*groups.shape, x.shape[2])), weights.shape[1]
    result = np.empty_like(x, shape=(*groups.shape, width))
    for group in np.unique(groups).tolist():
        matrix, taken = weights[group], groups == group
        if scales is not None:
            steps = scales[group].reshape(width, -1, 1)
            origins = (
                1 << bits - 1 if zeros is None else zero_points(zeros[group], bits, scales[group].shape)[..., None]
            )
            fields = unpacked(matrix, bits, width).reshape(*steps.shape[:2], -1).astype(x.dtype)
            matrix = ((fields - origins) * steps).reshape(width, -1)
        result[taken] = wide_product(rows[taken], matrix.T)
    return result


def zero_points(packed: Tensor, bits: int, shape: tuple[int, ...]) -> Tensor:
    """One expert's, as (rows, blocks). They are packed along the last axis of its scales, which have `shape`."""
    return unpacked(packed, bits, packed.size // packed.shape[-1])[:, : shape[-1]].reshape(shape[0], -1)
