"""The small edits that passes are made of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from onnx import AttributeProto

from onnxloom.graph.builder import Names
from onnxloom.graph.model import Graph, Node, ValueInfo


def map_subgraphs(node: Node, change: Callable[[Graph], Graph]) -> Node:
    """`node` with `change` applied to each graph that it holds."""
    changed = {
        name: replace(a, value=change(a.value) if a.kind == AttributeProto.GRAPH else tuple(map(change, a.value)))
        for name, a in node.attributes.items()
        if a.graphs
    }
    if all(new.graphs == node.attributes[name].graphs for name, new in changed.items()):
        return node
    return replace(node, attributes={**node.attributes, **changed})


def redirect(node: Node, sources: Mapping[str, str]) -> Node:
    """`node` reading `sources[name]` wherever it read `name`, in its subgraphs too."""
    if not any(name in sources for name in node.reads):
        return node
    node = map_subgraphs(node, lambda graph: _redirect_graph(graph, sources))
    return replace(node, inputs=tuple(sources.get(name, name) for name in node.inputs))


def _redirect_graph(graph: Graph, sources: Mapping[str, str]) -> Graph:
    outer = {name: sources[name] for name in graph.outer_names if name in sources}
    nodes = tuple(redirect(node, outer) for node in graph.nodes)
    return replace(graph, nodes=nodes, outputs=_renamed(graph.outputs, outer))


def rename(graph: Graph, new_name: Callable[[str], str], outer: Mapping[str, str] | None = None) -> Graph:
    """`graph` with every name that it defines, at any depth, passed through `new_name` once."""
    own = dict.fromkeys((*graph.input_names, *graph.initializers, *graph.producers))
    names = {name: (outer or {}).get(name, name) for name in graph.outer_names} | {old: new_name(old) for old in own}
    nodes = tuple(
        replace(
            map_subgraphs(node, lambda subgraph: rename(subgraph, new_name, names)),
            inputs=tuple(name and names[name] for name in node.inputs),
            outputs=tuple(name and names[name] for name in node.outputs),
        )
        for node in graph.nodes
    )
    return replace(
        graph,
        nodes=nodes,
        inputs=_renamed(graph.inputs, names),
        outputs=_renamed(graph.outputs, names),
        value_info=_renamed((info for info in graph.value_info if info.name in own), names),
        initializers={names[name]: tensor for name, tensor in graph.initializers.items()},
        initializer_annotations={names[k]: v for k, v in graph.initializer_annotations.items() if k in own},
    )


def with_unique_names(graph: Graph) -> Graph:
    """`graph` with no name defined in two scopes, so that nodes can move between them. Its own names stay."""
    if not any(True for node in graph.nodes for _ in node.subgraphs):
        return graph
    names, seen = Names(graph), set(graph.local_names)

    def unique(name: str) -> str:
        name = names.fresh(name) if name in seen else name
        seen.add(name)
        return name

    return replace(graph, nodes=tuple(map_subgraphs(node, lambda body: rename(body, unique)) for node in graph.nodes))


def _renamed(infos: Iterable[ValueInfo], names: Mapping[str, str]) -> tuple[ValueInfo, ...]:
    return tuple(replace(info, name=names.get(info.name, info.name)) for info in infos)
