"""The first step of everything that gives a model meaning."""

from collections.abc import Collection
from dataclasses import replace

from onnxloom.errors import ModelError, quoted
from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.model import Model
from onnxloom.opset.declared import mark_double_outputs
from onnxloom.opset.inline import inline_functions
from onnxloom.opset.repairs import repaired
from onnxloom.opset.schemas import check_against_schema, newest_opsets, schema_of
from onnxloom.opset.subgraphs import without_listed_constants

# Up to this IR version every initializer had to be listed as an input, so that says nothing of its being replaced.
LAST_IR_WITHOUT_DEFAULTS = 3


def prepare_model(source: ModelSource | Model, own_operators: Collection[tuple[str, str]] = ()) -> Model:
    """Loads a model, inlines its local functions, repairs it and checks each node against its schema.

    Nodes of `own_operators`, given as (domain, operator), and of unknown operators are left as they are.
    """
    model = repaired(inline_functions(load_model(source), lambda node: (node.domain, node.op_type) in own_operators))
    for domain, version in model.opsets.items():
        _check_opset(domain, version)
    for node in (node for graph in model.graph.walk() for node in graph.nodes):
        if (node.domain, node.op_type) in own_operators:
            continue
        if node.version < 1 and node.domain in newest_opsets():
            raise ModelError(f"The model imports no opset of the domain {_named(node.domain)}, which its {node} needs.")
        _check_opset(node.domain, node.version)
        if schema := schema_of(node):
            check_against_schema(node, schema)
    graph = without_listed_constants(model.graph) if model.ir_version <= LAST_IR_WITHOUT_DEFAULTS else model.graph
    return replace(model, graph=mark_double_outputs(graph))


def _check_opset(domain: str, version: int) -> None:
    newest = newest_opsets().get(domain, version)
    # onnxruntime's optimizer imports every domain that it knows, its own at versions that mean nothing.
    if version > newest and (not domain or domain.startswith("ai.onnx")):
        raise ModelError(
            f"The model imports opset {version} of {_named(domain)}, and the installed onnx knows up to {newest}. "
            f"Upgrade onnx and onnxloom, or export the model at opset {newest} or lower."
        )


def _named(domain: str) -> str:
    return quoted(domain or "ai.onnx")
