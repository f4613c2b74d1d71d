"""Which value of one model stands for which of another."""

from collections import defaultdict
from typing import NamedTuple

from onnxloom.errors import OnnxLoomError, listed
from onnxloom.graph.model import Graph, Node
from onnxloom.inspection.comparing.grids import Grid, dequantized_values, quantized_values
from onnxloom.values import Value

# A quantizer drops these, since the ends of its grid do their work.
_CLIPPING = ("Relu", "Clip")
# What onnxruntime's quantizer adds to the name of a value that it turns to integers.
_AS_INTEGERS = "_quantized"


class Side(NamedTuple):
    """A value of one model. With a `grid`, it is integers that stand for the other model's floats."""

    name: str
    grid: Grid | None = None

    def read(self, value: Value) -> Value:
        return self.grid.dequantized(value) if self.grid else value


class Pair(NamedTuple):
    ours: Side
    theirs: Side


def is_less_quantized(one: Graph, other: Graph) -> bool:
    def rounds(graph: Graph) -> bool:
        return bool(quantized_values(graph)) or any(
            n.op_type in ("DequantizeLinear", "MatMulNBits") for n in graph.nodes
        )

    return rounds(other) and not rounds(one)


def output_pairs(first: Graph, second: Graph) -> list[Pair]:
    """By name, or by position if the names differ."""
    ours, theirs = first.output_names, second.output_names
    if len(ours) == len(theirs) and set(ours) != set(theirs):
        spare = iter([name for name in theirs if name not in ours])
        names = {name: name if name in theirs else next(spare, name) for name in ours}
    else:
        names = {name: name for name in (*ours, *theirs) if name in first.local_names and name in second.local_names}
    if not names:
        raise OnnxLoomError(f"The models have no output in common: {listed(ours)} against {listed(theirs)}.")
    return [Pair(Side(name), Side(partner)) for name, partner in names.items()]


def inner_pairs(first: Graph, second: Graph, outputs: list[Pair]) -> list[Pair]:
    """Values of one name, or what a quantizer has made of them."""
    if is_less_quantized(second, first):
        pairs = [Pair(theirs, ours) for ours, theirs in _with_quantized(second, first)]
    else:
        pairs = _with_quantized(first, second)
    taken = {pair.ours.name for pair in outputs}, {pair.theirs.name for pair in outputs}
    return [pair for pair in pairs if pair.ours.name not in taken[0] and pair.theirs.name not in taken[1]]


def _with_quantized(plain: Graph, other: Graph) -> list[Pair]:
    ours, theirs = _readers(plain), _readers(other)
    our_integers, their_integers, floats = quantized_values(plain), quantized_values(other), dequantized_values(other)

    def partner(name: str) -> Side | None:
        if name in our_integers or any(node.op_type == "QuantizeLinear" for node in ours[name]):
            return Side(name) if name in other.producers else None
        candidate = name if name in other.producers else name + _AS_INTEGERS
        if grid := their_integers.get(candidate):
            return Side(candidate, grid)
        # Before its QuantizeLinear, a value has yet to be rounded, and clipped if it is a Relu's.
        if theirs[name] and all(node.op_type == "QuantizeLinear" for node in theirs[name]):
            rounded = theirs[name][0].outputs[0]
            if restored := [node.outputs[0] for node in theirs[rounded] if node.op_type == "DequantizeLinear"]:
                return Side(restored[0])
            if grid := their_integers.get(rounded):
                return Side(rounded, grid)
        return Side(name) if name in other.producers else None

    fed = (name for name in plain.input_names if name not in plain.initializers)
    sides = {name: side for name in (*fed, *plain.producers) if (side := partner(name))}
    pairs = []
    for name, side in sides.items():
        # The integers keep the name of the value before the Relu that they have taken in.
        if (side.grid or side.name in floats) and len(ours[name]) == 1 and ours[name][0].is_op(*_CLIPPING):
            after = ours[name][0].outputs[0]
            name = name if after in sides else after
        pairs.append(Pair(Side(name), side))
    return pairs


def _readers(graph: Graph) -> dict[str, list[Node]]:
    readers = defaultdict(list)
    for node in graph.nodes:
        for name in dict.fromkeys(node.reads):
            readers[name].append(node)
    return readers
