"""CDist. The metrics that are ratios are taken in float64."""

from onnxloom.composites.ml.operands import element_type
from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var, nonzero
from onnxloom.graph.model import MICROSOFT, Node
from onnxloom.kernels.ml.distances import read_metric
from onnxloom.opset.ml_attributes import FLOAT64

_NORMS = {"euclidean": "ReduceL2", "sqeuclidean": "ReduceSumSquare"}


def differences(rows: Var, points: Var) -> Var:
    """Each row less each point, as [rows, points, features]."""
    return rows.unsqueeze(1) - points


@composite("CDist", domain=MICROSOFT)
def pairwise_distances(a: Var, b: Var, *, node: Node) -> Var:
    metric = read_metric(node)
    if metric in _RATIOS:
        return _RATIOS[metric](a.cast(FLOAT64), b.cast(FLOAT64)).cast(element_type(a))
    gaps = differences(a, b)
    if metric in _NORMS:
        return gaps.reduce(_NORMS[metric], [2])
    return gaps.op("Abs").reduce("ReduceSum" if metric == "cityblock" else "ReduceMax", [2])


def _cosine(rows: Var, points: Var) -> Var:
    first, second = (x / x.reduce("ReduceL2", [1], keep=True) for x in (rows, points))
    return 1 - first.op("Gemm", second, transB=1).op("Clip", -1, 1)


def _correlation(rows: Var, points: Var) -> Var:
    return _cosine(*(x - x.reduce("ReduceMean", [1], keep=True) for x in (rows, points)))


def _canberra(rows: Var, points: Var) -> Var:
    sizes = nonzero(differences(rows.op("Abs"), -points.op("Abs")))
    return (differences(rows, points).op("Abs") / sizes).sum([2])


def _bray_curtis(rows: Var, points: Var) -> Var:
    return differences(rows, points).reduce("ReduceL1", [2]) / differences(rows, -points).reduce("ReduceL1", [2])


def _hamming(rows: Var, points: Var) -> Var:
    return rows.unsqueeze(1).equals(points).op("Not").cast(FLOAT64).reduce("ReduceMean", [2])


_RATIOS = {
    "cosine": _cosine,
    "correlation": _correlation,
    "canberra": _canberra,
    "braycurtis": _bray_curtis,
    "hamming": _hamming,
}
