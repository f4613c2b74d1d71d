"""A model with new nodes in the place of old ones, and with the opsets that they need."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from onnxloom.graph.model import ML, Model, Node
from onnxloom.graph.save import to_proto
from onnxloom.passes.extract import with_nodes

# Old enough for any runtime, and new enough for every standard node that is added.
OPSET = 9


def mended_with(model: Model, added: Sequence[Node]) -> onnx.ModelProto:
    newest = max(model.opsets[ML], *(node.version for node in added if node.domain == ML))
    opsets = {"": OPSET, **model.opsets, ML: newest}
    return to_proto(replace(model, graph=with_nodes(model.graph, added), opsets=opsets))
