"""Replaces calls of local functions by their bodies."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from onnxloom.errors import ModelError, quoted
from onnxloom.graph.builder import Names, make_node
from onnxloom.graph.model import Function, Graph, Model, Node
from onnxloom.graph.rewrite import map_subgraphs, rename
from onnxloom.limits import MAX_EXPANDED_NODES, MAX_FUNCTION_DEPTH, MAX_SUBGRAPH_DEPTH
from onnxloom.opset.functions import bound_body
from onnxloom.opset.schemas import newest_opsets


def inline_functions(model: Model, keep: Callable[[Node], bool] = lambda node: False) -> Model:
    """`model` with no local functions. Values of the main graph keep their names; calls that `keep` stay."""
    if not model.functions:
        return model
    _check_expansion(model)
    opsets = dict(model.opsets)
    for function in model.functions.values():
        opsets = {**function.opsets, **opsets}
    names, budget = Names(model.graph), [MAX_EXPANDED_NODES]

    def expand(node: Node, depth: int, calls: int) -> Iterator[Node]:
        # Graphs passed as attributes can multiply in ways that the count made beforehand does not see.
        budget[0] -= 1
        if budget[0] < 0 or calls > MAX_FUNCTION_DEPTH:
            raise _too_large()
        function = model.function_called_by(node)
        if function is None or keep(node):
            yield map_subgraphs(node, lambda subgraph: inline(subgraph, depth + 1, calls))
            return
        try:
            body = bound_body(function, node)
        except ValueError as error:
            raise ModelError(f"{node} is invalid: {error}.", node=node.name, operator=node.op_type) from None
        for inner in spliced(body, node, names, opsets.get("", newest_opsets()[""])):
            yield from expand(inner, depth, calls + 1)

    def inline(graph: Graph, depth: int, calls: int) -> Graph:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise ModelError(f"Subgraphs are nested past the limit of {MAX_SUBGRAPH_DEPTH} levels.")
        return replace(graph, nodes=tuple(inner for node in graph.nodes for inner in expand(node, depth, calls)))

    return replace(model, graph=inline(model.graph, 0, 0), opsets=opsets, functions={})


def spliced(body: Graph, call: Node, names: Names, opset: int) -> list[Node]:
    """The nodes of a bound function body, reading the inputs of `call` and writing its outputs."""
    prefix = (call.name or call.op_type)[-80:]
    given = dict(zip(body.input_names, call.inputs, strict=True))
    for formal, actual in zip(body.output_names, call.outputs, strict=True):
        if actual and formal not in given:
            given[formal] = actual
    # The body's own names are renamed first, so a subgraph that shadows one of them gets a fresh name.
    renamed = rename(body, lambda name: given.pop(name) if name in given else names.fresh(f"{prefix}/{name}"))
    nodes = [replace(node, name=names.fresh(f"{prefix}/{node.name or node.op_type}")) for node in renamed.nodes]
    for source, actual in zip(renamed.output_names, call.outputs, strict=True):
        if actual and source != actual:
            nodes.append(make_node("Identity", [source], [actual], opset))
    return nodes


def _check_expansion(model: Model) -> None:
    """Counts the nodes that inlining would give, without making them."""
    sizes: dict[Function, int] = {}

    def size_of(root: Graph, callers: tuple[Function, ...]) -> int:
        total = 0
        for node in (node for graph in root.walk() for node in graph.nodes):
            function = model.function_called_by(node)
            if function in callers:
                raise ModelError(f"The local function {quoted(node.op_type)} is recursive: it calls itself.")
            if function is not None and function not in sizes:
                if len(callers) >= MAX_FUNCTION_DEPTH:
                    raise _too_large()
                sizes[function] = size_of(function.body, (*callers, function))
            total += 1 if function is None else 1 + sizes[function]
        return total

    if size_of(model.graph, ()) > MAX_EXPANDED_NODES:
        raise _too_large()


def _too_large() -> ModelError:
    return ModelError(
        f"The local functions expand past the limit of {MAX_EXPANDED_NODES:,} nodes "
        f"or {MAX_FUNCTION_DEPTH} nested calls."
    )
