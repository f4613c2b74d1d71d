"""The row of an embedding that stands for padding, which PyTorch's `padding_idx` holds at zero."""

import numpy as np

from onnxloom.graph.model import Graph, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.opset.traits import Trait, has_trait

_FEWEST_ROWS = 3


def padding_row(graph: Graph, name: str) -> int | None:
    """The only row of zeros in a table that is only looked up. A file keeps no other sign of it.

    A model with no mask relies on those zeros: were they trained, its answers would change with the amount of padding.
    """
    table = graph.constant(name)
    if table.ndim != 2 or len(table) < _FEWEST_ROWS or table.shape[1] < 2:
        return None
    rows = [row for row in np.flatnonzero(table[:, 0] == 0).tolist() if not table[row].any()]
    return rows[0] if len(rows) == 1 and _is_only_looked_up(graph, name) else None


def _is_only_looked_up(graph: Graph, name: str) -> bool:
    def looks_up(node: Node) -> bool:
        if has_trait(node, Trait.COPIES):
            return _is_only_looked_up(graph, node.outputs[0])
        return node.is_op("Gather") and attribute_value(node, "axis") == 0

    return all(looks_up(node) for node in graph.nodes if name in node.reads)
