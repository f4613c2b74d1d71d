"""How gradient rules are registered.

An entry of `rules` takes a `SweepStep` and gives one gradient for each input of the node, with the shape of that
input. None is a gradient of zero. An input left off the end has no gradient, and asking for it is an error. A rule
refuses with ValueError, whose text completes "Cannot differentiate the <Operator> node 'name': ...". Rules see
nodes of opset 21 or later only, and use only operators that have rules themselves. An operator with no entry is
differentiated through its function body.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from onnxloom.composites.tape import Tape
from onnxloom.composites.values import Var, zeros_like
from onnxloom.graph.model import Node
from onnxloom.opset.binding import keywords_for
from onnxloom.opset.registry import Registry

F = TypeVar("F", bound=Callable[..., Any])
Gradients: TypeAlias = Sequence[Var | None]

rules = Registry("onnxloom.gradients")


@dataclass(frozen=True)
class SweepStep:
    """A node that the sweep has reached. `seeds` are the gradients of its outputs, None for zero.

    `wanted` names the values whose gradients matter. A node with subgraphs gives those of `node.captured` too,
    after its inputs'.
    """

    tape: Tape
    node: Node
    seeds: Sequence[Var | None]
    wanted: frozenset[str]

    @property
    def inputs(self) -> list[Any]:
        """Values, and None for each omitted input."""
        return [self.tape.var(name) if name else None for name in self.node.inputs]

    @property
    def outputs(self) -> list[Var]:
        return self.tape.vars(self.node.outputs)

    def seed(self, position: int = 0) -> Var:
        return self.seeds[position] or zeros_like(self.outputs[position])


@dataclass(frozen=True)
class Expansion:
    """What an entry gives instead of gradients: the node's outputs, computed by simpler nodes for the sweep to take."""

    outputs: Sequence[Var | None]


def _several(result: Var | Gradients) -> Gradients:
    return (result,) if isinstance(result, Var) else result


def _apply_rule(function: Callable[..., Any], step: SweepStep) -> Gradients:
    return _several(function(step.seed(), step.outputs[0], *step.inputs, **keywords_for(function, step.node)))


def _apply_expansion(function: Callable[..., Any], step: SweepStep) -> Expansion:
    return Expansion(_several(function(*step.inputs, **keywords_for(function, step.node))))


def _registrar(apply: Callable[..., Any], *op_types: str, domain: str = "") -> Callable[[F], F]:
    def register(function: F) -> F:
        rules(*op_types, domain=domain)(partial(apply, function))
        return function

    return register


# Registers `function(g, y, *inputs, **attributes)` for an operator whose one float output `y` has the gradient `g`.
rule = partial(_registrar, _apply_rule)
# Registers `function(*inputs, **attributes)`, a composite that serves for the gradient alone.
expansion = partial(_registrar, _apply_expansion)
