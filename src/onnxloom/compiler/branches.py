"""An If or Loop that cannot be part of one native call. It becomes a step, whose bodies are lowered apart."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from onnxloom.compiler.formulas import BOOL, INT64
from onnxloom.compiler.lowered import Kind, Lowered
from onnxloom.compiler.lowering.registry import expect, validating
from onnxloom.compiler.scope import Known, Scope, is_fully_known, is_untyped
from onnxloom.dims import Dim, Size, symbols_of
from onnxloom.graph.model import Graph, Node
from onnxloom.opset.subgraphs import check_subgraphs
from onnxloom.shapes.result import UNKNOWN, OnnxKind, ShapeResult

LowerGraph: TypeAlias = Callable[[Scope, Graph], Lowered]


def lower_apart(scope: Scope, lower_graph: LowerGraph, node: Node) -> None:
    expect(not any(is_untyped(scope[name]) for name in node.reads), "only a run shows the rank of an input of it")
    with validating():
        check_subgraphs(node)
    bodies = _Bodies(scope, lower_graph, node)
    kind, lowered, results = _branch(bodies, node) if node.is_op("If") else _loop(bodies, node)
    # The step's inputs must start with both the count and the condition.
    own = node.inputs if kind is Kind.IF else (*node.inputs, "", "")[: max(2, len(node.inputs))]
    scope.call_on_host(kind, node, (*own, *bodies.outer), bodies=lowered)
    for name, result in zip(node.outputs, results, strict=False):
        if name:
            scope.add_array(name, _seen_from(scope, result))


class _Bodies:
    """A body knows all that its scope does. It gets the arrays that it reads, and those that show their sizes."""

    def __init__(self, scope: Scope, lower_graph: LowerGraph, node: Node) -> None:
        self.scope, self._lower_graph, self._captured = scope, lower_graph, node.captured
        results = [scope[name] for name in node.reads]
        formulas = (size for result in results if result.formulas is not None for size in result.formulas.flat)
        symbols = symbols_of(*filter(None, formulas)).union(*(result.symbols for result in results))
        self._witnesses = {name: place for name, place in scope.out.witnesses.items() if name in symbols}
        self._shown = dict.fromkeys(array for array, _ in self._witnesses.values())
        self.outer = (*dict.fromkeys((*(n for n in node.captured if not is_fully_known(scope[n])), *self._shown)),)

    def lower(self, body: Graph, inputs: Mapping[str, ShapeResult]) -> Lowered:
        scope = self.scope
        inner = Scope(scope.builder.target, scope.names)
        inner.out.witnesses.update(self._witnesses)
        inner.out.shapes.update({name: scope.out.shapes[name] for name in self._shown})
        inner.known.update({name: Known(scope[name]) for name in self._captured})
        inner.known.update({name: Known(scope[name], name=name) for name in self.outer})
        for name, result in inputs.items():
            inner.add_array(name, result)
        inner.out.inputs = (*inputs, *self.outer)
        return self._lower_graph(inner, body)


def _branch(bodies: _Bodies, node: Node) -> tuple[Kind, tuple[Lowered, ...], Sequence[ShapeResult]]:
    then, otherwise = (bodies.lower(node.attributes[name].value, {}) for name in ("then_branch", "else_branch"))
    return Kind.IF, (then, otherwise), [*map(ShapeResult.either, then.results, otherwise.results)]


def _loop(bodies: _Bodies, node: Node) -> tuple[Kind, tuple[Lowered, ...], Sequence[ShapeResult]]:
    """Lowers the body for ever looser types of the states, until a turn keeps them."""
    scope, body, condition = bodies.scope, node.attributes["body"].value, "".join(node.inputs[1:2])
    states = [scope[condition] if condition else ShapeResult.tensor(BOOL, ()), *(scope[n] for n in node.inputs[2:])]
    states = [_loosened(state, state) for state in states]
    while True:
        lowered = bodies.lower(body, dict(zip(body.input_names, (ShapeResult.tensor(INT64, ()), *states), strict=True)))
        before, states = states, [*map(_loosened, states, lowered.results)]
        expect(not any(map(is_untyped, states)), "only a run shows the ranks of its states")
        if states == before:
            break
    elements = lowered.results[len(states) :]
    stacks = [ShapeResult.tensor(x.dtype, None if x.shape is None else (UNKNOWN, *x.shape)) for x in elements]
    return Kind.LOOP, (lowered,), [*states[1:], *stacks]


def _loosened(state: ShapeResult, result: ShapeResult) -> ShapeResult:
    either = state.either(result).without_contents()
    return either if either.kind is OnnxKind.TENSOR else either.without_shape()


def _seen_from(scope: Scope, result: ShapeResult) -> ShapeResult:
    """A symbol of a body means nothing outside it."""

    def seen(size: Dim) -> Size:
        return size if size.symbols <= scope.out.witnesses.keys() else UNKNOWN

    return result.without_contents().map_sizes(seen)
