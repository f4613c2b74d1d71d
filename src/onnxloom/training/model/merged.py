"""Parameters that PyTorch's exporters store once because they are equal, as the scales of new norms all are.

Trained as one, they would stay equal, and a BatchNormalization's variance would move with its scale.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from onnxloom.graph.builder import Names
from onnxloom.graph.model import Graph, Model, Node
from onnxloom.training.model.naming import as_noted, module_of, noted_arguments, noted_call
from onnxloom.training.model.storage import TRAINABLE_DTYPES

# The older exporter makes each repeat an Identity. It keeps a parameter's name, but not that of what it has folded.
_REPEAT, _FOLDED = re.compile(r"Identity_\d+"), re.compile(r"onnx::\w+|\d+")
# It numbers the later calls of a module.
_LATER_CALL = re.compile(r"_\d+(?=\.|$)")
_NORMS = ("LayerNormalization", "InstanceNormalization", "RMSNormalization")
# The ones and zeros of a norm that has no parameters. They are known as literals by such a name.
_MADE_UP = "Constant"


def separated(model: Model) -> Model:
    """Each parameter has an initializer of its own. It is `model` itself if none were merged."""
    graph = _with_noted_parameters(_with_own_repeats(model.graph))
    return model if graph is model.graph else replace(model, graph=graph)


def _weights(graph: Graph) -> set[str]:
    arrays = {name: value for name, value in graph.initializers.items() if isinstance(value, np.ndarray)}
    return {name for name, value in arrays.items() if value.dtype.name in TRAINABLE_DTYPES} - {*graph.input_names}


def _with_own_repeats(graph: Graph) -> Graph:
    """Each call of a shared layer, as in ALBERT, has a repeat of its folded matrix too. Those stay one weight."""
    weights = _weights(graph)
    identities = (node for node in graph.nodes if node.is_op("Identity") and _REPEAT.fullmatch(node.name))
    repeats = {node.outputs[0]: node.inputs[0] for node in identities if node.inputs[0] in weights}
    named = {name for name in repeats if not _FOLDED.fullmatch(name)}
    # By a stored tensor and a layer, the value that the layer reads for it.
    firsts = {(source, _layer_of(graph, source, source, named)): source for source in set(repeats.values())}
    nodes, added = [], {}
    for node in graph.nodes:
        if (name := next(iter(node.outputs), "")) not in repeats:
            nodes.append(node)
            continue
        source = repeats[name]
        first = name if name in named else firsts.setdefault((source, _layer_of(graph, name, source, named)), name)
        if first == name:
            added[name] = graph.constant(source)
        else:
            nodes.append(replace(node, inputs=(first,)))
    return replace(graph, nodes=tuple(nodes), initializers={**graph.initializers, **added}) if added else graph


def _layer_of(graph: Graph, name: str, source: str, repeated: Collection[str]) -> str | None:
    """Ones and zeros belong to the module that reads them. A layer that is a copy of another has a `repeated` bias."""
    reader = next((node for node in graph.nodes if name in node.inputs and not node.is_op("Identity")), None)
    if reader is None:
        return None
    if (value := graph.constant(source)).size and value.min() == value.max():
        return _LATER_CALL.sub("", module_of(reader) or "")
    sums = (node for node in graph.nodes if node.is_op("Add") and reader.outputs[0] in node.inputs)
    return next((bias for node in sums for bias in node.inputs if bias in repeated), None)


def _with_noted_parameters(graph: Graph) -> Graph:
    weights, uses = _weights(graph), defaultdict[str, list[tuple[int, int]]](list)
    for number, node in enumerate(graph.nodes):
        for place in (place for place, name in enumerate(node.inputs) if name in weights):
            uses[node.inputs[place]].append((number, place))
    names, nodes, added = Names(graph), list(graph.nodes), {}
    for stored in (name for name, places in uses.items() if len(places) > 1 and graph.constant(name).size > 1):
        owners = {(number, place): _parameter_at(graph.nodes[number], place) for number, place in uses[stored]}
        known = [owner for owner in owners.values() if owner]
        if len({*map(as_noted, known)}) < 2:
            continue
        keeper = stored if as_noted(stored) in map(as_noted, known) else known[0]
        new_names = {as_noted(keeper): stored}
        for (number, place), owner in owners.items():
            if owner and as_noted(owner) not in new_names:
                new_names[as_noted(owner)] = name = names.fresh(owner)
                added[name] = graph.constant(stored)
            inputs = list(nodes[number].inputs)
            inputs[place] = new_names[as_noted(owner or keeper)]
            nodes[number] = replace(nodes[number], inputs=tuple(inputs))
    return replace(graph, nodes=tuple(nodes), initializers={**graph.initializers, **added}) if added else graph


def _parameter_at(node: Node, place: int) -> str | None:
    """The name that the author knew this input by, if the node's note tells it."""
    call = noted_call(node)
    arguments = [name for _, name in noted_arguments(call)]
    if node.is_op(*_NORMS) and place and call and (not arguments or "group_norm" in call):
        return _MADE_UP
    if node.is_op("BatchNormalization") and place and len(arguments) in (2, 4):
        # A norm with no parameters has only its statistics.
        found = [_MADE_UP, _MADE_UP, *arguments][place - 5]
    elif len(arguments) == 2:
        weight, bias = sorted(arguments, key=lambda name: name.endswith("bias"))
        found = bias if place == 2 or node.is_op("Add") else weight
    elif len(arguments) == 1 and place < 2:
        found = arguments[0]
    else:
        return None
    prefix = as_noted(f"{module_of(node)}.")
    return f"{module_of(node)}.{found.removeprefix(prefix)}" if found.startswith(prefix) else found
