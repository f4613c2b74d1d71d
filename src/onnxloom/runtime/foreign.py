"""The steps that an executable leaves to its session: nodes on NumPy kernels, and nodes of unknown types."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from blake3 import blake3

from onnxloom.executable.format import Foreign
from onnxloom.executable.plan import AssumptionError, Observer, Plan, Step
from onnxloom.graph.model import Graph, Node, ValueInfo
from onnxloom.graph.rewrite import with_unique_names
from onnxloom.kernels.bodies import Runnable
from onnxloom.runtime.compiled import CompiledGraph, Engine
from onnxloom.runtime.planner import Planner
from onnxloom.values import Value


def foreign_step(action: Foreign, engine: Engine) -> Step:
    kind, node = pickle.loads(action.node)
    digest = blake3(action.node).hexdigest()
    if kind != "UNTYPED":
        planner: Planner = _BodyCompiler(engine.operators, engine, digest, streams=engine.streams)
        if kind == "DERIVED":
            planner = Planner({}, streams=engine.streams)
        return planner.step(node)._replace(reason=action.reason)
    graph = Graph((node,), (), tuple(map(ValueInfo, node.outputs)))
    nested, names = _Nested(engine, digest, with_unique_names(graph)), (*node.inputs, *node.captured)
    places = [names.index(name) for name in graph.outer_names]

    def run(*inputs: Value, observer: Observer | None = None) -> tuple[Value, ...]:
        return tuple(nested.run([inputs[place] for place in places], observer))

    return Step(run, (), (), (), "compiled when typed", nested=True)


class _Nested:
    """A graph that is compiled when a run shows the types of its inputs."""

    def __init__(self, engine: Engine, request: object, graph: Graph) -> None:
        self.input_names, self._graph, self._engine = (*graph.input_names, *graph.outer_names), graph, engine
        self._positions = tuple(range(len(graph.outputs)))
        declared = [graph.declared_types.get(name) for name in self.input_names]
        self._compiled = CompiledGraph(engine, request, declared, lambda: graph)

    def run(self, inputs: Sequence[Value], observer: Observer | None = None) -> list[Value]:
        try:
            return self._compiled.run(inputs, self._positions, observer)[1]
        except AssumptionError as error:
            reason = str(error)
        results = (self._as_written if observer is None else self._as_written.because(reason)).run(inputs, observer)
        self._engine.warn_of_numpy("A subgraph", reason)
        return results

    @cached_property
    def _as_written(self) -> Plan:
        return Planner(self._engine.operators, streams=self._engine.streams).plan(self._graph)


@dataclass(frozen=True)
class _BodyCompiler(Planner):
    engine: Engine
    digest: str

    def plan_body(self, node: Node, attribute: str) -> Runnable:
        return _Nested(self.engine, (self.digest, attribute), node.attributes[attribute].value)
