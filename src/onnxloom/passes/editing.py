"""New models from old: a part, a simpler form, a wider one. Each has its local functions inlined."""

from collections.abc import Iterable
from dataclasses import replace

import onnx

from onnxloom.errors import ModelError
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Model
from onnxloom.graph.save import to_proto
from onnxloom.opset.prepare import prepare_model
from onnxloom.passes.extract import extract_graph, with_double_outputs_declared
from onnxloom.passes.float64 import widen_graph
from onnxloom.passes.simplify import simplify

Names = str | Iterable[str] | None
# For the standard nodes that an edit adds to a model that has only ai.onnx.ml ones.
_ADDED_OPSET = 13
# Before this, every initializer had to be listed as an input.
_FIRST_IR_WITH_CONSTANTS = 4


def extract(model: ModelSource, inputs: Names = None, outputs: Names = None) -> onnx.ModelProto:
    """The part of `model` from the values `inputs` to the values `outputs`, which default to the model's own.

    Types are inferred. Those of the model's inputs that the part still needs follow `inputs`.
    """
    return to_proto(extracted(model, inputs, outputs))


def optimize(model: ModelSource) -> onnx.ModelProto:
    """`model` with constants and fixed shapes folded, and no repeated or dead node. The result is standard ONNX."""
    return to_proto(optimized(model))


def to_float64(model: ModelSource) -> onnx.ModelProto:
    """`model` with float64 for every float32, float16 and bfloat16 tensor, its inputs and outputs too.

    Scalers, linear models and support vector machines become standard operators. An operator that ONNX defines
    only for float32 stands between casts; trees compare in float64, and their scores are rounded once.
    """
    return to_proto(widened(model))


def extracted(source: ModelSource | Model, inputs: Names, outputs: Names) -> Model:
    model = prepare_model(source)
    ends = model.graph.output_names if outputs is None else _listed(outputs)
    if not ends:
        raise ModelError("A model needs at least one output.")
    return replace(model, graph=extract_graph(model.graph, _listed(inputs or ()), ends))


def optimized(source: ModelSource | Model) -> Model:
    model = _ready_for_new_nodes(prepare_model(source))
    return replace(model, graph=with_double_outputs_declared(simplify(model.graph, model.opsets)))


def widened(source: ModelSource | Model) -> Model:
    model = _ready_for_new_nodes(prepare_model(source))
    return replace(model, graph=widen_graph(model.graph, model.opsets[""]))


def _listed(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _ready_for_new_nodes(model: Model) -> Model:
    opsets = {"": _ADDED_OPSET, **model.opsets}
    if model.ir_version >= _FIRST_IR_WITH_CONSTANTS:
        return replace(model, opsets=opsets)
    graph = model.graph
    graph = replace(graph, inputs=tuple(info for info in graph.inputs if info.name not in graph.initializers))
    return replace(model, graph=graph, opsets=opsets, ir_version=_FIRST_IR_WITH_CONSTANTS)
