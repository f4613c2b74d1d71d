"""A model with new nodes in the place of old ones, and with the opsets that they need."""

from collections.abc import Sequence
from dataclasses import replace

import onnx
from onnx import numpy_helper

from onnxloom.graph.model import ML, Model, Node
from onnxloom.graph.save import to_proto
from onnxloom.passes.extract import with_nodes

# Old enough for any runtime, and new enough for every standard node that is added.
OPSET = 9
# Before this, each initializer had to be an input too.
_IR_WITH_CONSTANTS = 4


def mended_with(model: Model, added: Sequence[Node], constants: Sequence[onnx.TensorProto] = ()) -> onnx.ModelProto:
    newest = max(model.opsets[ML], *(node.version for node in added if node.domain == ML))
    opsets, graph = {"": OPSET, **model.opsets, ML: newest}, model.graph
    if constants:
        arrays = {constant.name: numpy_helper.to_array(constant) for constant in constants}
        graph = replace(graph, initializers={**graph.initializers, **arrays})
        model = replace(model, ir_version=max(model.ir_version, _IR_WITH_CONSTANTS))
        opsets[""] = max(opsets[""], OPSET)
    return to_proto(replace(model, graph=with_nodes(graph, added), opsets=opsets))
