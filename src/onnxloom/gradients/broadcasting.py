"""Undoing a broadcast."""

from onnxloom.composites.values import Var


def unbroadcast(g: Var, x: Var) -> Var:
    """`g` summed over the axes along which `x` was broadcast to meet it."""
    if g.known_shape is None or x.known_shape is None:
        return g.sum() if x.known_shape == () else _sum_at_run_time(g, x, _unit_axes(x, g))
    added = g.rank - x.rank
    differing = [axis for axis, size in enumerate(x.shape) if g.shape[added + axis] not in (size, 1)]
    # A symbolic size that is not provably the result's may turn out to be 1.
    doubtful = [axis for axis in differing if not isinstance(x.shape[axis], int)]
    g = g.sum(range(added)).sum([axis for axis in differing if x.shape[axis] == 1], keep=True)
    if not doubtful:
        return g
    axes = x.tape.integers(doubtful).op("Compress", x.sizes(doubtful).equals(1))
    return _sum_at_run_time(g, x, axes)


def _unit_axes(x: Var, g: Var) -> Var:
    sizes = x.sizes()
    added = g.sizes().sizes() - sizes.sizes()
    return sizes.op("Pad", x.tape.vector(added, 0), 1).equals(1).op("NonZero").reshape(-1)


def _sum_at_run_time(g: Var, x: Var, axes: Var) -> Var:
    return g.op("ReduceSum", axes, noop_with_empty_axes=1).op("Reshape", x.sizes(), allowzero=1).shaped_as(x)
