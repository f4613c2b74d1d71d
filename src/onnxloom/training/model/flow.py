"""How values flow through a graph and its subgraphs, as one flat list of nodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from onnxloom.forests.table import TREE_OPERATORS
from onnxloom.gradients.quantized import INTEGER_PRODUCTS, QUANTIZERS
from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.model import ML, Graph, Node
from onnxloom.opset.schemas import attribute_value, schema_of
from onnxloom.training.model.storage import lifted_attributes
from onnxloom.values import is_float

# The operator of a made-up node that carries a loop's state into its body.
STATE = "loop state"
_STEP_FUNCTIONS = (
    *("Floor", "Ceil", "Round", "Sign", "Hardmax", "EyeLike"),
    *("RandomNormalLike", "RandomUniformLike", "Bernoulli"),
    *("Binarizer", "OneHotEncoder", "LabelEncoder", "TfIdfVectorizer", *TREE_OPERATORS),
)


def flat_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes, with If, Loop and Scan replaced by their bodies and links to them. Names must be unique."""
    for node in graph.nodes:
        if node.is_op("If"):
            for branch in node.subgraphs:
                yield from flat_nodes(branch)
                yield from _links(branch.output_names, node.outputs)
        elif node.is_op("Loop", "Scan"):
            yield from _flat_loop(node, node.attributes["body"].value)
        else:
            yield replace(node, inputs=(*node.inputs, *node.captured)) if node.captured else node


def _flat_loop(node: Node, body: Graph) -> Iterator[Node]:
    skipped = 2 if node.is_op("Loop") else 0
    formals, results = body.input_names[skipped:], body.output_names[skipped // 2 :]
    actuals = node.inputs[len(node.inputs) - len(formals) :]
    n_states = len(formals) - attribute_value(node, "num_scan_inputs", 0)
    for position, (actual, formal) in enumerate(zip(actuals, formals, strict=False)):
        if position >= n_states or _is_copy(body, results[position], formal):
            yield Node("Identity", (actual,), (formal,), {}, node.version)
        else:
            yield Node(STATE, (actual, results[position]), (formal,), {}, node.version)
    yield from flat_nodes(body)
    yield from _links(results, node.outputs)


def _is_copy(graph: Graph, name: str, source: str) -> bool:
    while (node := graph.producers.get(name)) and node.is_op("Identity"):
        name = node.inputs[0]
    return name == source


def _links(sources: Iterable[str], targets: Iterable[str]) -> Iterator[Node]:
    return (Node("Identity", (source,), (target,), {}, 1) for source, target in zip(sources, targets, strict=False))


def reaching(nodes: Iterable[Node], output: str) -> set[str]:
    """The values in which a small change can change `output`."""
    sources = defaultdict(list)
    # The gradient passes straight through these integers.
    rounded: set[str] = set()
    for node in nodes:
        smooth = _smooth_inputs(node)
        if node.op_type in QUANTIZERS or (node.is_op(*INTEGER_PRODUCTS) and not rounded.isdisjoint(node.inputs)):
            rounded.add(node.outputs[0])
            sources[node.outputs[0]].append(smooth[: 1 if node.op_type in QUANTIZERS else 2])
            continue
        for position, name in enumerate(node.outputs):
            if _may_be_float(node, position):
                sources[name].append(smooth)
    found, pending = {output}, [output]
    while pending:
        for group in sources[pending.pop()]:
            pending += (fresh := set(group) - found)
            found |= fresh
    return found


def _smooth_inputs(node: Node) -> tuple[str, ...]:
    inputs = () if node.op_type in _STEP_FUNCTIONS else node.inputs[:1] if node.is_op("CastLike") else node.inputs
    return (*filter(None, inputs), *(lifted_attributes(node).values() if node.domain == ML else ()))


def _may_be_float(node: Node, position: int) -> bool:
    if node.is_op("Cast") and node.version >= 6:
        return is_float(dtype_of(attribute_value(node, "to")))
    schema = schema_of(node)
    if schema is None or schema.standard is None:
        return True
    formals = schema.standard.outputs
    return any("float" in name or "double" in name for name in formals[min(position, len(formals) - 1)].types)


def downstream(nodes: Iterable[Node], sources: Iterable[str]) -> set[str]:
    """`sources`, and everything that is computed from them."""
    found = set(filter(None, sources))
    for node in nodes:
        if not (found.isdisjoint(node.reads) and found.isdisjoint(lifted_attributes(node).values())):
            found.update(filter(None, node.outputs))
    return found


def upstream(nodes: Sequence[Node], results: Iterable[str]) -> set[str]:
    """`results`, and everything that they are computed from."""
    found = set(filter(None, results))
    for node in reversed(nodes):
        if not found.isdisjoint(node.outputs):
            found.update(node.reads)
    return found
