"""How composite operators are registered and written.

A composite is a plain function, like a kernel: a `Var` for each input by position (None if omitted), and attributes by
keyword. It returns a value for each output. It sees types and shapes, whose sizes may be symbolic, but no contents.
It refuses with ValueError, whose text completes "<Operator> node 'name' failed on <input types>: ...".

It serves as the operator's function body, so it stands in for each kernel, shape rule, lowering and gradient rule that
the operator lacks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, wraps
from typing import Any, TypeAlias, TypeVar, cast

from onnxloom.composites.facts import Facts
from onnxloom.composites.tape import COMPOSITE_OPSET, Tape
from onnxloom.composites.values import UnknownShapeError, Var
from onnxloom.errors import quoted
from onnxloom.graph.builder import Names
from onnxloom.graph.model import ML, Graph, Node, ValueInfo
from onnxloom.opset.binding import keywords_for, parameters_of
from onnxloom.opset.functions import composites
from onnxloom.values import ValueType

F = TypeVar("F", bound=Callable[..., Any])
Outputs: TypeAlias = Sequence[Var | None]


def composite(*op_types: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    def register(function: F) -> F:
        composites(*op_types, since=since, domain=domain)(Composite(function))
        return function

    return register


@dataclass(frozen=True)
class Composite:
    function: Callable[..., Var | Outputs]

    def __call__(self, node: Node, input_types: Sequence[ValueType | None]) -> Graph | None:
        """The node's function body, or None if too little is known of its inputs."""
        try:
            # These hold their weights in their attributes, so no two are alike.
            if node.domain == ML:
                return _body(self, node, input_types)
            return _shared_body(self, _Call.of(node), tuple(input_types))
        except UnknownShapeError:
            return None

    def expand(self, node: Node, inputs: Sequence[Var | None], **offered: Any) -> Outputs:
        """Adds the simpler nodes to the tape of `inputs`. `offered` values go to the parameters of their names."""
        for parameter, value in zip(parameters_of(self.function), inputs, strict=False):
            if value is None and parameter.annotation is Var:
                raise ValueError(f"it omits its required input {quoted(parameter.name)}")
        results = self.function(*inputs, **keywords_for(self.function, node, **offered))
        return (results,) if isinstance(results, Var) else results


@dataclass(frozen=True)
class _Call:
    """A node, equal to those that differ in names alone, as the layers of a network do. They share one body."""

    key: tuple[Any, ...]
    node: Node = field(compare=False)

    @staticmethod
    def of(node: Node) -> "_Call":
        settings = tuple((name, repr(a.plain)) for name, a in node.attributes.items() if not name.startswith("__"))
        return _Call(
            (
                node.domain,
                node.op_type,
                node.version,
                settings,
                *(tuple(map(bool, n)) for n in (node.inputs, node.outputs)),
            ),
            node,
        )


@lru_cache(maxsize=256)
def _shared_body(entry: Composite, call: _Call, input_types: tuple[ValueType | None, ...]) -> Graph:
    return _body(entry, call.node, input_types)


def _body(entry: Composite, node: Node, input_types: Sequence[ValueType | None]) -> Graph:
    inputs = tuple(ValueInfo(f"input_{position}", given) for position, given in enumerate(input_types))
    frame = Graph((), inputs, (), name=node.op_type)
    tape = Tape(COMPOSITE_OPSET, Names(frame), Facts(frame))
    values = [tape.var(info.name) if name else None for info, name in zip(inputs, node.inputs, strict=True)]
    try:
        results = entry.expand(node, values, is_body=True)[: len(node.outputs)]
    finally:
        # A node that cannot take its inputs leaves their rank unknown, which the composite may then stumble on.
        for failure in tape.facts.failures:
            raise ValueError(f"in its function body, {failure}")
    results = [*results, *[None] * (len(node.outputs) - len(results))]
    for position in (position for position, name in enumerate(node.outputs) if name and not results[position]):
        raise ValueError(f"it has no output {position} with these attributes")
    # An omitted output still has a place in the body, which the cheapest value of its type fills.
    kept = (
        value if name and value else value.like(0) if value else tape.constant(0, "int64")
        for name, value in zip(node.outputs, results, strict=True)
    )
    outputs = tuple(ValueInfo(tape.output(value).name) for value in kept)
    body = tape.finish(replace(frame, outputs=outputs))
    # An error in a run names the node of the body that it comes from.
    return replace(body, nodes=tuple(replace(part, name=f"{node.op_type}/{part.outputs[0]}") for part in body.nodes))


def widened(function: F) -> F:
    """Computes in float32 if the inputs are narrow floats, and rounds the one result to the type of the first."""

    @wraps(function)
    def run(x: Var, *others: Var | None, **attributes: Any) -> Var:
        return function(x.widened(), *(value and value.widened() for value in others), **attributes).cast_like(x)

    return cast(F, run)
