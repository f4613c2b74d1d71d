"""What a graph reads of its inputs: which columns at all, and whether a size depends on their values."""

from collections.abc import Iterator

import numpy as np

from onnxloom.explanation.running import Feeds
from onnxloom.graph.model import ML, Graph, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.values import STRING, Tensor

# The sizes of their results depend on the values of any input, or of any but the first.
_SIZED_BY_VALUES = {"NonZero", "Unique", "NonMaxSuppression", "Range", "ConstantOfShape", "If", "Loop"}
_SIZED_BY_VALUES |= {"StringSplit", "StringNormalizer", "Tokenizer"}
_SIZED_BY_OPTIONS = {"Compress", "Reshape", "Slice", "Expand", "Tile", "TopK", "Pad", "Resize", "OneHot", "Split"}


def sized_by_values(graph: Graph) -> set[str]:
    """The values whose shape may differ between two runs on feeds of one shape."""
    varying = {name for name in graph.input_names if name not in graph.initializers}
    found: set[str] = set()
    for node in graph.nodes:
        deciding = node.reads if node.op_type in _SIZED_BY_VALUES else ()
        deciding = node.inputs[1:] if node.op_type in _SIZED_BY_OPTIONS else deciding
        if node.is_op("Shape", "Size"):
            varying.update(node.outputs if node.inputs[0] in found else ())
            continue
        # Counts of words have one width, however long the texts are.
        inherits = found.intersection(node.reads) and not node.is_op("TfIdfVectorizer")
        if varying.intersection(deciding) or inherits:
            found.update(filter(None, node.outputs))
        if varying.intersection(node.reads):
            varying.update(filter(None, node.outputs))
    return found


def without_unread(graph: Graph, feeds: Feeds) -> dict[str, Tensor]:
    """`feeds` with blanks for the columns that no node reads, such as those that a pipeline drops."""
    blanked = {}
    for name, value in feeds.items():
        is_read = np.full(value.shape[1:], name in graph.output_names)
        for columns in _reads(graph, name, value):
            is_read[columns] = True
        blanked[name] = np.where(is_read, value, np.array("" if value.dtype == STRING else 0, value.dtype))
    return blanked


def _reads(graph: Graph, name: str, value: Tensor) -> Iterator[Tensor | tuple[()]]:
    for node in (node for node in graph.nodes if name in node.reads):
        if value.ndim == 2 and _picks_columns(node) and node.inputs[1] in graph.initializers:
            yield graph.constant(node.inputs[1]) % value.shape[1]
        else:
            yield ()


def _picks_columns(node: Node) -> bool:
    is_gather = node.is_op("Gather") and attribute_value(node, "axis") in (1, -1)
    return is_gather or node.is_op("ArrayFeatureExtractor", domain=ML)
