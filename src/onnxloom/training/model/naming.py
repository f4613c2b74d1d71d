"""The names that a model's author knew its matrices by, where an exporter has replaced them with numbers."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import onnx

from onnxloom.graph.model import Graph, Node
from onnxloom.opset.traits import Trait, has_trait

_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "MatMulNBits", "MatMulInteger", "ConvInteger", "FusedMatMul")
_PASSING = ("Transpose", "QuantizeLinear", "DequantizeLinear")
_SCOPES = "pkg.torch.onnx.name_scopes"
# PyTorch's exporter notes each node's call, with the parameters and buffers among its arguments.
_CALL, _ARGUMENT = "pkg.torch.onnx.fx_node", re.compile(r"[(\s]%([pb])_(\w+)(?=[,)])")


def layer_names(graph: Graph) -> dict[str, str]:
    """For each stored matrix or filter whose layer can be told, a name such as `encoder.layer.0.dense.weight`."""
    readers = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    found: dict[str, str] = {}
    for node in graph.nodes:
        if node.op_type in _LAYERS and (stored := stored_source(graph, node.inputs[1])):
            biases = [*node.inputs[2:3], *_added_to(node.outputs[0], readers)]
            by_bias = (name.removesuffix(".bias") for name in biases if name.endswith(".bias"))
            if (layer := next(by_bias, None) or module_of(node)) and not stored.endswith(".weight"):
                found.setdefault(stored, f"{layer}.weight")
    return found


def stored_source(graph: Graph, name: str) -> str | None:
    """The initializer or Constant that `name` is, but for its order of axes, its type or rounding."""
    while (node := graph.producers.get(name)) and (node.op_type in _PASSING or has_trait(node, Trait.COPIES)):
        name = node.inputs[0]
    return name if name in graph.initializers or (node and node.is_op("Constant")) else None


def _added_to(name: str, readers: dict[str, list[Node]]) -> Iterator[str]:
    for node in readers[name]:
        if node.is_op("Add"):
            yield from node.inputs


def noted_call(node: Node) -> str:
    return _note(node, _CALL) or ""


def noted_arguments(call: str) -> list[tuple[bool, str]]:
    """For each of its parameters and buffers, whether it is a parameter, and its name `as_noted`."""
    return [(kind == "p", name) for kind, name in _ARGUMENT.findall(call)]


def as_noted(name: str) -> str:
    return name.replace(".", "_").lower()


def parameters_and_buffers(graph: Graph) -> tuple[set[str], set[str]]:
    """The initializers that the notes show to be one or the other."""
    readers = (
        node for node in graph.nodes if node.annotations and not graph.initializers.keys().isdisjoint(node.inputs)
    )
    is_parameter = {name: kind for node in readers for kind, name in noted_arguments(noted_call(node))}
    known = {name for name in graph.initializers if as_noted(name) in is_parameter}
    parameters = {name for name in known if is_parameter[as_noted(name)]}
    return parameters, known - parameters


def _note(node: Node, key: str) -> str | None:
    entries = onnx.NodeProto.FromString(node.annotations).metadata_props
    return next((entry.value for entry in entries if entry.key == key), None)


def module_of(node: Node) -> str | None:
    """PyTorch's exporter notes each node's modules, and its older one writes them into the node's name."""
    if scopes := _note(node, _SCOPES):
        with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
            # The last scope is the operator's own.
            return str(ast.literal_eval(scopes)[-2]) or None
    modules: list[str] = []
    for part in node.name.strip("/").split("/")[:-1]:
        # An item of a list repeats the list's name, as in /layer1/layer1.0/conv1/Conv.
        if modules and re.fullmatch(rf"{re.escape(modules[-1])}\.\d+", part):
            modules.pop()
        modules.append(part)
    return ".".join(modules) or None
