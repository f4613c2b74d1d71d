"""Finds GELU where an exporter has spelled it out. Its gradient then needs no value but the input."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

from onnxloom.graph.builder import make_node
from onnxloom.graph.model import Graph, Node
from onnxloom.passes.prune import prune
from onnxloom.training.loss.arithmetic import OPSETS
from onnxloom.training.model.outputs import constant_value

# A polynomial in a value and its gate: the coefficient for each pair of their powers.
_Terms: TypeAlias = dict[tuple[int, int], float]

_VALUE: _Terms = {(1, 0): 1.0}
_GELU: _Terms = {(1, 0): 0.5, (1, 1): 0.5}
# By the gate's operator: Gelu's attribute `approximate`, and the gate's argument.
_GATES: dict[str, tuple[str, _Terms]] = {
    "Erf": ("none", {(1, 0): math.sqrt(0.5)}),
    "Tanh": ("tanh", {(1, 0): math.sqrt(2 / math.pi), (3, 0): math.sqrt(2 / math.pi) * 0.044715}),
}
_HIGHEST_POWER = 3
# Exporters round the constants to float32.
_TOLERANCE = 2e-7


@dataclass(frozen=True)
class _Formula:
    """`gate` is the operator that was applied to `source` on the way, if any."""

    source: str | None
    terms: _Terms
    gate: str | None = None


def with_whole_gelus(graph: Graph) -> Graph:
    if not any(node.is_op(*_GATES) for node in graph.nodes):
        return graph
    formulas: dict[str, _Formula] = {}
    nodes = []
    for node in graph.nodes:
        formula = _formula_of(graph, node, formulas)
        if formula and formula.source and formula.gate and _are_close(formula.terms, _GELU):
            approximate = _GATES[formula.gate][0]
            node = make_node(
                "Gelu", [formula.source], node.outputs, OPSETS[""], name=node.name, approximate=approximate
            )
        elif formula:
            formulas[node.outputs[0]] = formula
        nodes.append(node)
    return prune(replace(graph, nodes=tuple(nodes)))


def _formula_of(graph: Graph, node: Node, formulas: dict[str, _Formula]) -> _Formula | None:
    """None unless the node's result is a polynomial in one value and its gate."""
    if not node.is_op("Add", "Mul", "Div", "Pow", *_GATES):
        return None
    operands = [formulas.get(name) or _leaf(graph, name) for name in node.inputs]
    sources = {operand.source for operand in operands} - {None}
    gates = {operand.gate for operand in operands} - {None}
    if len(sources) != 1 or len(gates) > 1:
        return None
    source, gate, first, second = sources.pop(), next(iter(gates), None), operands[0].terms, operands[-1].terms
    number = None if operands[-1].source else second[0, 0]
    if node.op_type in _GATES:
        return _Formula(source, {(0, 1): 1.0}, node.op_type) if _are_close(first, _GATES[node.op_type][1]) else None
    if node.is_op("Add"):
        terms = {powers: first.get(powers, 0) + second.get(powers, 0) for powers in {*first, *second}}
    elif node.is_op("Mul"):
        terms = _product(first, second)
    elif node.is_op("Div") and number:
        terms = _product(first, {(0, 0): 1 / number})
    elif node.is_op("Pow") and number in (2, 3):
        terms = reduce(_product, [first] * int(number or 0))
    else:
        return None
    return _Formula(source, terms, gate) if max(map(sum, terms)) <= _HIGHEST_POWER else None


def _leaf(graph: Graph, name: str) -> _Formula:
    number = constant_value(graph, name)
    if number is not None and number.shape == () and number.dtype.kind in "fi":
        return _Formula(None, {(0, 0): float(number)})
    return _Formula(name, _VALUE)


def _product(first: _Terms, second: _Terms) -> _Terms:
    terms: _Terms = defaultdict(float)
    for (power, gates), factor in first.items():
        for (other_power, other_gates), other_factor in second.items():
            terms[power + other_power, gates + other_gates] += factor * other_factor
    return terms


def _are_close(found: _Terms, wanted: _Terms) -> bool:
    return found.keys() == wanted.keys() and all(math.isclose(found[k], wanted[k], rel_tol=_TOLERANCE) for k in found)
