"""CDist, as standard operators. The metrics that are ratios are taken in float64."""

from onnxloom.graph.element_types import code_of
from onnxloom.kernels.ml.distances import read_metric
from onnxloom.opset.ml_attributes import FLOAT64
from onnxloom.passes.expansion import Expansion, NoExpansionError


def differences(e: Expansion, rows: str, points: str) -> str:
    """Each row less each point, as [rows, points, features]."""
    return e.op("Sub", e.op("Unsqueeze", rows, e.integers([1])), points)


def pairwise_distances(e: Expansion) -> tuple[str, ...]:
    metric = read_metric(e.node)
    if len(e.input_shape(0)) != 2 or len(e.input_shape(1)) != 2:
        raise NoExpansionError
    rows, points, dtype = e.features(e.input_shape(1)[1], e.input_dtype()), e.node.inputs[1], e.input_dtype()
    if metric in _RATIOS:
        wide = (e.cast(x, dtype, FLOAT64) for x in (rows, points))
        return (e.cast(_RATIOS[metric](e, *wide), FLOAT64, dtype),)
    gaps = differences(e, rows, points)
    if metric in ("sqeuclidean", "euclidean"):
        squares = e.reduce("ReduceSumSquare", gaps, 2, keepdims=0)
        return (e.op("Sqrt", squares) if metric == "euclidean" else squares,)
    return (e.reduce("ReduceSum" if metric == "cityblock" else "ReduceMax", e.op("Abs", gaps), 2, 0),)


def _cosine(e: Expansion, rows: str, points: str) -> str:
    first, second = (e.op("Div", x, e.reduce("ReduceL2", x, 1, keepdims=1)) for x in (rows, points))
    cosines = e.op("Clip", e.op("Gemm", first, second, transB=1), e.number(-1, FLOAT64), one := e.number(1, FLOAT64))
    return e.op("Sub", one, cosines)


def _correlation(e: Expansion, rows: str, points: str) -> str:
    return _cosine(e, *(e.op("Sub", x, e.reduce("ReduceMean", x, 1, keepdims=1)) for x in (rows, points)))


def _canberra(e: Expansion, rows: str, points: str) -> str:
    sizes = differences(e, e.op("Abs", rows), e.op("Neg", e.op("Abs", points)))
    sizes = e.op("Where", e.op("Equal", sizes, e.number(0, FLOAT64)), e.number(1, FLOAT64), sizes)
    return e.reduce("ReduceSum", e.op("Div", e.op("Abs", differences(e, rows, points)), sizes), 2, keepdims=0)


def _bray_curtis(e: Expansion, rows: str, points: str) -> str:
    both = (differences(e, rows, other) for other in (points, e.op("Neg", points)))
    return e.op("Div", *(e.reduce("ReduceL1", x, 2, keepdims=0) for x in both))


def _hamming(e: Expansion, rows: str, points: str) -> str:
    differs = e.op("Not", e.op("Equal", e.op("Unsqueeze", rows, e.integers([1])), points))
    return e.reduce("ReduceMean", e.op("Cast", differs, to=code_of(FLOAT64)), 2, keepdims=0)


_RATIOS = {
    "cosine": _cosine,
    "correlation": _correlation,
    "canberra": _canberra,
    "braycurtis": _bray_curtis,
    "hamming": _hamming,
}
