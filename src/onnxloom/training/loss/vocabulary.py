"""Cross-entropy over a large vocabulary, a block of classes at a time, so that the logits are held only once."""

from collections.abc import Iterable, Iterator

import numpy as np

from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Graph
from onnxloom.opset.traits import Trait, source_of
from onnxloom.training.loss.arithmetic import Arithmetic
from onnxloom.training.loss.sizes import OpenSizes
from onnxloom.training.model.outputs import constant_value

_FEWEST_TO_SPLIT, _MOST_BLOCKS = 8192, 32
# The backward pass sums over a block's classes, and a panel of so many terms fits the cache.
_BLOCK_CLASSES = 2048
# A matrix of logits with a row for each token, and the classes of its columns.
Block = tuple[str, range]


def logit_blocks(
    calc: Arithmetic, graph: Graph, sizes: OpenSizes, logits: str, n_classes: int
) -> Iterator[Block] | None:
    """None unless the classes are many, and `logits` is a product with a matrix, but for a bias, scale or cap."""
    logits, adjustments = _before_adjustments(graph, logits)
    node, bias = graph.producers.get(logits), None
    if node and node.is_op("Add"):
        product, bias = node.inputs[::-1] if sizes.whole(node.inputs[0]) == (n_classes,) else node.inputs
        node = graph.producers.get(product) if sizes.whole(bias) == (n_classes,) else None
    if n_classes < _FEWEST_TO_SPLIT or not (node and node.is_op("MatMul") and sizes.of(node.inputs[1]) == (n_classes,)):
        return None
    states, matrix = node.inputs

    def block(start: int, stop: int) -> Block:
        bounds = [calc.integers([number]) for number in (start, stop, -1)]
        scores = calc("MatMul", calc("Flatten", states, axis=-1), calc("Slice", matrix, *bounds))
        scores = calc("Add", scores, calc("Slice", bias, *bounds)) if bias else scores
        scores = calc("Cast", scores, to=code_of(calc.dtype))
        for op_type, *numbers in adjustments:
            scores = calc(op_type, scores, *(calc("CastLike", number, scores) for number in numbers))
        return scores, range(start, stop)

    # Each block's nodes are written when it is asked for. The backward pass then ends one block before the next.
    size = _BLOCK_CLASSES * -(-n_classes // (_BLOCK_CLASSES * _MOST_BLOCKS))
    return (block(start, min(start + size, n_classes)) for start in range(0, n_classes, size))


def _before_adjustments(graph: Graph, logits: str) -> tuple[str, list[tuple[str, ...]]]:
    """Gemma caps its logits, and Cohere's models scale them. Each step is an operator and any number that it takes."""
    adjustments: list[tuple[str, ...]] = []
    while node := graph.producers.get(logits := source_of(graph, logits, Trait.COPIES)):
        if not node.is_op("Mul", "Div", "Tanh"):
            break
        is_swapped = node.is_op("Mul") and _is_number(graph, node.inputs[0])
        source, *numbers = node.inputs[::-1] if is_swapped else node.inputs
        if not all(_is_number(graph, number) for number in numbers):
            break
        logits = source
        adjustments.insert(0, (node.op_type, *numbers))
    return logits, adjustments


def _is_number(graph: Graph, name: str) -> bool:
    value = constant_value(graph, name)
    return value is not None and value.shape in ((), (1,))


def token_log_loss(calc: Arithmetic, blocks: Iterable[Block], target: str) -> str:
    """Its gradient reads the logits and one number for each row, so no log-probabilities are kept beside them."""
    across, totals, picked = calc.integers([1]), [], []
    for logits, classes in blocks:
        wanted = calc("Reshape", target, calc("Concat", calc("Shape", logits, end=1), across, axis=0))
        picked.append(calc("ReduceSum", calc("Where", calc("Equal", wanted, np.array(classes)), logits, 0), across))
        totals.append(calc("ReduceLogSumExp", logits, across))
    return calc("Sub", calc("ReduceLogSumExp", calc("Concat", *totals, axis=1), across), calc("Sum", *picked))
