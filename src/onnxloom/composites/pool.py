"""Pooling over whole images."""

from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var, nonzero, where


@composite("GlobalAveragePool")
def global_average_pool(x: Var) -> Var:
    return x.reduce("ReduceMean", range(2, x.rank), keep=True)


@composite("GlobalMaxPool")
def global_max_pool(x: Var) -> Var:
    return x.reduce("ReduceMax", range(2, x.rank), keep=True)


@composite("GlobalLpPool", since=2)
def global_lp_pool(x: Var, *, p: int) -> Var:
    if p <= 0:
        raise ValueError(f"p must be positive, not {p}")
    sums = x.op("Abs").op("Pow", p).sum(range(2, x.rank), keep=True)
    # The root has no slope at zero.
    return where(sums.equals(0), 0, nonzero(sums).op("Pow", 1 / p))
