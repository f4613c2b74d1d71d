"""Tells a classifier's scores from an encoder's hidden states, which must not be trained as classes."""

from collections.abc import Sequence

from onnxloom.errors import quoted
from onnxloom.graph.model import ML, Graph
from onnxloom.opset.traits import Trait, data_inputs, has_trait
from onnxloom.training.errors import TrainingError
from onnxloom.training.model.flow import downstream

_HEADS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Einsum", "Conv", "LogSoftmax")
# These leave scores as scores, if no more than one of their inputs comes from the data.
_AFFINE = ("Add", "Sub", "Mul", "Div", "Neg")
_ADVICE = (
    "Add a layer that gives one score for each class, name such a value with output_name (--output-name), "
    "or fit a classifier on the features that OnnxTransformer gives."
)


def check_one_score_a_class(name: str, row_shape: Sequence[int]) -> None:
    if sum(size > 1 for size in row_shape) > 1:
        raise TrainingError(
            f"The model has no classification head: {quoted(name)} has shape {list(row_shape)} for each sample, as an "
            f"encoder's hidden states do, and y has one label for each. {_ADVICE}"
        )


def check_head(graph: Graph, name: str, n_columns: int, n_labels: int) -> None:
    """For raw scores with no labels of their own. y may lack most classes only if a linear layer gives the scores."""
    if 2 * n_labels < n_columns and not _ends_in_head(graph, name):
        raise TrainingError(
            f"The model seems to have no classification head: {quoted(name)} has {n_columns:,} values for each sample, "
            f"which come from no linear layer or softmax, and y has {n_labels} labels. {_ADVICE} "
            "If the values are the scores of classes, end the model with a Softmax."
        )


def _ends_in_head(graph: Graph, name: str) -> bool:
    data = downstream(graph.nodes, (name for name in graph.input_names if name not in graph.initializers))
    while node := graph.producers.get(name):
        sources = [name for name in data_inputs(node) if name in data]
        keeps_scores = node.is_op(*_AFFINE) or has_trait(node, Trait.COPIES, Trait.RESHAPES)
        if not (keeps_scores and len(sources) == 1):
            return node.op_type in _HEADS or (node.domain == ML and node.op_type != "Normalizer")
        name = sources[0]
    return False
