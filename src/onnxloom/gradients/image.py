"""AffineGrid."""

from onnxloom.composites.values import Var, concat, identity_matrix
from onnxloom.gradients.registry import rule


@rule("AffineGrid")
def affine_grid(g: Var, y: Var, theta: Var, size: Var, *, align_corners: int) -> Var:
    rank = size.sizes() - 2
    unchanged = identity_matrix(theta.size(1), theta).op("Pad", [0, 0, 0, 1]).unsqueeze(0)
    points = unchanged.op(
        "AffineGrid", concat([size.like([1]), size.op("Slice", [1], rank + 2)]), align_corners=align_corners
    )
    return g.reshape(0, -1, rank).swap() @ points.reshape(-1, rank).op("Pad", [0, 0, 0, 1], 1)
