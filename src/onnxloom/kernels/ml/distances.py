"""com.microsoft's CDist."""

import numpy as np

from onnxloom.graph.model import MICROSOFT, Node
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.limits import check_tensor_size
from onnxloom.opset.ml_attributes import read_choice
from onnxloom.values import Tensor

_METRICS = (
    *("euclidean", "sqeuclidean", "cityblock", "manhattan", "chebyshev"),
    *("cosine", "correlation", "canberra", "braycurtis", "hamming"),
)
_BLOCK_ENTRIES = 1 << 20


def read_metric(node: Node) -> str:
    """The node's metric, by SciPy's name for it."""
    return read_choice(node, "metric", _METRICS).replace("manhattan", "cityblock")


def distances(a: Tensor, b: Tensor, metric: str) -> Tensor:
    """Taken from the differences in float64, so that points far from the origin lose no accuracy."""
    from scipy.spatial.distance import cdist

    return cdist(a, b, metric)


@kernel_factory("CDist", domain=MICROSOFT)
def pairwise_distances(*, node: Node) -> Kernel:
    metric = read_metric(node)

    def run(a: Tensor, b: Tensor) -> Tensor:
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
            raise ValueError("it takes two matrices with the same number of columns")
        result = np.empty(check_tensor_size((len(a), len(b)), a.dtype), a.dtype)
        step, points = max(1, _BLOCK_ENTRIES // max(1, len(b))), b.astype(np.float64)
        for start in range(0, len(a), step):
            result[start : start + step] = distances(a[start : start + step], points, metric)
        return result

    return run
