"""onnxruntime's rotary embeddings, as the standard one."""

from onnxloom.composites.attention import merge_heads, split_heads
from onnxloom.composites.registry import composite
from onnxloom.composites.values import UnknownShapeError, Var, arange
from onnxloom.graph.model import MICROSOFT


def table_width(cos: Var) -> int:
    if not isinstance(width := cos.shape[-1], int):
        raise UnknownShapeError("the width of its cos_cache is unknown; declare it in the model")
    return width


def rotated(heads: Var, positions: Var, cos: Var, sin: Var, interleaved: int, size: int | None = None) -> Var:
    """`positions` has one for each token, or only the first of them all. `size` is that of the part that turns."""
    if positions.rank < 2:
        positions = positions.reshape(1, 1) + arange(heads.size(2))
    return heads.op("RotaryEmbedding", cos, sin, positions, interleaved=interleaved, rotary_embedding_dim=size)


@composite("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Var, positions: Var, cos: Var, sin: Var, *, interleaved: int, num_heads: int, rotary_embedding_dim: int
) -> Var:
    if x.rank != 3:
        return rotated(x, positions, cos, sin, interleaved, rotary_embedding_dim)
    if rotary_embedding_dim:
        heads = split_heads(x, num_heads)
    else:
        heads = x.reshape(0, 0, x.sizes([2]) / (size := cos.sizes([1]) * 2), size).swap(1, 2)
    return merge_heads(rotated(heads, positions, cos, sin, interleaved, rotary_embedding_dim))
