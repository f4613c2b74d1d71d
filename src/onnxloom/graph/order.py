"""Checks that every name is written once and can be computed, and puts nodes in running order."""

import heapq
from collections import Counter, defaultdict
from dataclasses import replace

from onnxloom.errors import ModelError, quoted
from onnxloom.graph.model import Graph, Node


def ordered(graph: Graph) -> Graph:
    """`graph` with its nodes sorted. Nodes that are already in order stay as they are."""
    _check_single_writers(graph)
    position = {name: index for index, node in enumerate(graph.nodes) for name in node.outputs if name}
    needs = [{position[name] for name in node.reads if name in position} for node in graph.nodes]
    if all(other < index for index, others in enumerate(needs) for other in others):
        return graph
    readers = defaultdict(list)
    for index, others in enumerate(needs):
        for other in others:
            readers[other].append(index)
    ready, order = [index for index, others in enumerate(needs) if not others], []
    while ready:
        order.append(index := heapq.heappop(ready))
        for reader in readers[index]:
            needs[reader].remove(index)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(needs):
        raise ModelError(f"The graph has a cycle: the {_node_on_cycle(graph, needs)} depends on its own output.")
    return replace(graph, nodes=tuple(graph.nodes[index] for index in order))


def _node_on_cycle(graph: Graph, needs: list[set[int]]) -> Node:
    index, seen = next(index for index, others in enumerate(needs) if others), set()
    while index not in seen:
        seen.add(index)
        index = min(needs[index])
    return graph.nodes[index]


def _check_single_writers(graph: Graph) -> None:
    for name, count in Counter(graph.input_names).items():
        if count > 1:
            raise ModelError(f"The input {quoted(name)} is declared more than once.")
    writers: dict[str, Node | str] = dict.fromkeys(graph.initializers, "initializer")
    writers |= dict.fromkeys(graph.input_names, "graph's input")
    for node in graph.nodes:
        for name in filter(None, node.outputs):
            if name in writers:
                raise ModelError(f"{quoted(name)} is written twice: by the {writers[name]} and by the {node}.")
            writers[name] = node


def check_closed(graph: Graph, owner: str) -> None:
    """Refuses a graph that reads a name which nothing defines."""
    for name in graph.outer_names:
        reader = next((f"the {node}" for node in graph.nodes if name in node.reads), "the list of outputs")
        raise ModelError(f"In {owner}, {reader} needs {quoted(name)}, which no input, initializer or node provides.")
