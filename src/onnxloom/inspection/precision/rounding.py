"""What the numbers of a model may have been before they were rounded to float32."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxloom.graph.builder import frozen
from onnxloom.graph.model import Graph, Model, Node
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import Tensor, Value

# A rounded number ends in this many zero bits only once in a thousand times. One that does, such as 3 or 2.5, is exact.
_EXACT_BITS = 10
_MULTIPLIERS = np.random.default_rng(0).integers(0, 1 << 32, 8, np.uint32) | np.uint32(1)
# Short of half a step, so that a moved number still rounds to the float32 that it came from.
_REACH = 0.49


def rounding_step(values: Tensor) -> Tensor:
    """The spacing of float32 at each value that looks rounded to it, and 0 at the others."""
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
        rounded = (narrow == values) & (narrow.view(np.uint32) % (1 << _EXACT_BITS) != 0)
        return np.where(rounded, np.ldexp(1.0, np.frexp(narrow)[1] - 24), 0.0)


def wide_runs(
    model: Model, names: Sequence[str], feeds: Mapping[str, Value], fixed: Mapping[str, Value]
) -> Iterator[list[Value]]:
    """The values `names` of a float64 model: first as it is, then with other numbers that round to the same ones.

    Equal numbers move alike, so a category still equals itself. The feeds in `fixed` never move.
    """
    session = InferenceSession(model, engine="numpy")
    yield session.run(names, {**feeds, **fixed})
    for multiplier in _MULTIPLIERS:
        moved = {name: _moved(value, multiplier) for name, value in feeds.items()}
        session = InferenceSession(replace(model, graph=_moved_graph(model.graph, multiplier)), engine="numpy")
        yield session.run(names, {**moved, **fixed})


def _moved(value: Value, multiplier: np.uint32) -> Value:
    if not isinstance(value, np.ndarray) or value.dtype != np.float64:
        return value
    with np.errstate(all="ignore"):
        bits = value.astype(np.float32).view(np.uint32)
        upwards = (bits ^ (bits >> 15)) * multiplier >> 31
        return frozen(value + np.where(upwards, _REACH, -_REACH) * rounding_step(value))


def _moved_graph(graph: Graph, multiplier: np.uint32) -> Graph:
    def moved(node: Node) -> Node:
        if node.is_op("Constant"):
            attributes = {name: replace(a, value=_moved(a.value, multiplier)) for name, a in node.attributes.items()}
            return replace(node, attributes=attributes)
        return map_subgraphs(node, lambda body: _moved_graph(body, multiplier))

    initializers = {name: _moved(tensor, multiplier) for name, tensor in graph.initializers.items()}
    return replace(graph, nodes=tuple(map(moved, graph.nodes)), initializers=initializers)
