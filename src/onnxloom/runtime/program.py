"""A graph on the NumPy engine, for one choice of outputs, with the checks on the way in and out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from onnxloom.errors import ConstraintError, RunError
from onnxloom.executable.feeds import checked_feeds
from onnxloom.executable.plan import Observer, Plan
from onnxloom.executable.results import owned
from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.passes.prune import prune
from onnxloom.runtime.blas import quiet_numpy
from onnxloom.runtime.planner import Planner
from onnxloom.values import Value


def select(graph: Graph, outputs: Sequence[str], overridden: frozenset[str]) -> Graph:
    """What `outputs` need of `graph`. Inputs with a default become constants, unless they are `overridden`."""
    chosen = prune(
        replace(
            graph,
            inputs=(),
            outputs=tuple(ValueInfo(name, graph.declared_types.get(name)) for name in outputs),
            initializers={name: tensor for name, tensor in graph.initializers.items() if name not in overridden},
        )
    )
    needed = set(chosen.outer_names)
    return replace(chosen, inputs=tuple(info for info in graph.inputs if info.name in needed))


class NumpyProgram:
    """Runs a closed graph as it is written. Making one checks every node."""

    def __init__(self, graph: Graph, planner: Planner, threads: int) -> None:
        self.graph, self._planner = graph, planner
        self._steps = [*map(planner.step, graph.nodes)]
        self._context = quiet_numpy(graph.nodes, threads)

    @cached_property
    def plan(self) -> Plan:
        return self._planner.plan(self.graph, self._steps)

    def run(self, feeds: Mapping[str, Value], observer: Observer | None = None) -> list[Value]:
        return self.execute(checked_feeds(self.graph.inputs, feeds), observer)

    def execute(self, inputs: list[Value], observer: Observer | None = None, reason: str = "") -> list[Value]:
        """`reason` is why the compiled engine has left these inputs to it."""
        plan = self.plan.because(reason) if reason and observer else self.plan
        try:
            with self._context():
                return owned(plan.run(inputs, observer), inputs)
        except RunError as error:
            if observer is None:
                self.blame_sizes(error, inputs)
            raise

    def blame_sizes(self, error: RunError, inputs: list[Value]) -> None:
        """Raises if the feeds break a constraint on sizes. It is looked for after a failure, so it can stop no run."""
        from onnxloom.shapes.inference import infer_graph

        opaque = dict.fromkeys(self._planner.operators, lambda *_, **__: None)
        shapes = {name: x.shape for name, x in zip(self.graph.input_names, inputs, strict=True) if hasattr(x, "shape")}
        if violation := infer_graph(self.graph, lenient=True, rules=opaque).violation(shapes):
            about = {"node": error.node, "operator": error.operator}
            raise ConstraintError(f"{violation} {error}", **about, input_types=error.input_types) from error
