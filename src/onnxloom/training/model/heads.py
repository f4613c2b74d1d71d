"""Tells a classifier's scores from an encoder's hidden states, which must not be trained as classes."""

import math
from collections.abc import Sequence

from onnxloom.errors import quoted
from onnxloom.gradients.quantized import INTEGER_PRODUCTS
from onnxloom.graph.model import ML, Graph
from onnxloom.opset.traits import Trait, data_inputs, has_trait
from onnxloom.training.errors import TrainingError
from onnxloom.training.model.flow import downstream
from onnxloom.training.model.quantized import scale_values

_HEADS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Einsum", "Conv", "ConvTranspose", "LogSoftmax")
_QUANTIZED_HEADS = (
    *(*INTEGER_PRODUCTS, "MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
    *("QLinearMatMul", "QLinearConv", "QGemm"),
)
# These leave scores as scores, if no more than one of their inputs comes from the data.
_SCALINGS = ("Mul", "Div", "Neg", "QuantizeLinear", "DequantizeLinear")
# These do so whatever the number.
_SUMS = ("Add", "Sub", "Sum", "Mean")
# These spread or pool the scores that are their first input, as a segmenter's last step does.
_RESAMPLINGS = ("Resize", "Upsample", "GlobalAveragePool", "AveragePool", "ReduceMean", "ReduceSum")
_ADVICE = (
    "Add a head with head='mean' (--head mean), name a value that holds scores with output_name (--output-name), "
    "or fit a classifier on the features that OnnxTransformer gives."
)


def check_one_score_a_class(name: str, row_shape: Sequence[int]) -> None:
    if sum(size > 1 for size in row_shape) > 1:
        raise TrainingError(
            f"The model has no classification head: {quoted(name)} has shape {list(row_shape)} for each sample, as an "
            f"encoder's hidden states do, and y has one label for each. {_ADVICE}"
        )


def find_class_axis(
    name: str, scores: tuple[int, ...], labels: tuple[int, ...], known: Sequence[int | None]
) -> int | None:
    """The axis of the classes, if each token or pixel has a label. The shapes are a sample's, and None is open.

    A matrix of labels that is as large as the scores is several labels a sample, and has no such axis.
    """
    axes = [axis for axis in range(len(scores)) if (*scores[:axis], *scores[axis + 1 :]) == labels]
    if not axes and math.prod(scores) != math.prod(labels) and len(scores) > 1:
        raise TrainingError(
            f"{quoted(name)} has shape {list(scores)} for each sample, and y has {list(labels)}. With a label for each "
            "token or pixel, y has the shape of the scores without their axis of classes."
        )
    if not axes or (len(labels) == 1 and math.prod(scores) == labels[0] and None not in known):
        return None
    fixed = [axis for axis in axes if not known or known[axis] is not None] or axes
    # Where the sizes leave a choice, images have their classes first, and tokens last.
    return 1 + (fixed[0] if len(labels) > 1 else fixed[-1])


def check_head(graph: Graph, name: str, n_columns: int, n_labels: int) -> None:
    """For raw scores with no labels of their own. y may lack most classes only if a linear layer gives the scores."""
    if 2 * n_labels < n_columns and not _ends_in_head(graph, name):
        raise TrainingError(
            f"The model seems to have no classification head: {quoted(name)} has {n_columns:,} values for each sample, "
            f"which come from no linear layer or softmax, and y has {n_labels} labels. {_ADVICE} "
            "If the values are the scores of classes, end the model with a Softmax."
        )


def _ends_in_head(graph: Graph, name: str) -> bool:
    """Whether each way back from the value leads to a linear layer."""
    data = downstream(graph.nodes, (name for name in graph.input_names if name not in graph.initializers))
    data -= scale_values(graph.nodes)
    # The values that must be scores, and those among them that are scaled afterwards.
    wanted, scaled = {name}, set[str]()
    for node in reversed(graph.nodes):
        if wanted.isdisjoint(node.outputs):
            continue
        wanted.difference_update(node.outputs)
        if node.op_type in (*_HEADS, *_QUANTIZED_HEADS) or (node.domain == ML and node.op_type != "Normalizer"):
            continue
        sources = data.intersection(node.inputs[:1] if node.is_op(*_RESAMPLINGS) else data_inputs(node))
        is_scaling = node.is_op(*_SCALINGS) and len(sources) == 1
        # A scaled Tanh caps a language model's logits. A bare one ends BERT's pooler.
        is_cap = node.is_op("Tanh") and node.outputs[0] in scaled
        passes_on = node.is_op(*_SUMS, *_RESAMPLINGS) or has_trait(node, Trait.COPIES, Trait.MOVES)
        if not (sources and (is_scaling or is_cap or passes_on)):
            return False
        wanted |= sources
        if is_scaling:
            scaled |= sources
    return not wanted
