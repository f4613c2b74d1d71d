"""A plan for one choice of outputs, with the checks on the way in and out."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from onnxloom.errors import ConstraintError, FeedError, RunError, listed, shortened
from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.passes.prune import prune
from onnxloom.runtime.blas import blas_limit, needs_limit
from onnxloom.runtime.feeds import checked_feed
from onnxloom.runtime.plan import Observer
from onnxloom.runtime.planner import Planner
from onnxloom.runtime.results import owned
from onnxloom.values import OptionalType, Value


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


class Program:
    """Runs a closed graph as it is written."""

    def __init__(self, graph: Graph, planner: Planner, threads: int) -> None:
        self.graph, self.planner, self.threads = graph, planner, threads
        self.plan = planner.plan(graph)
        self._needs_limit = needs_limit(graph.nodes, threads)

    def inputs_from(self, feeds: Mapping[str, Value]) -> list[Value]:
        inputs = self.graph.inputs
        missing = [info for info in inputs if info.name not in feeds and not isinstance(info.type, OptionalType)]
        if missing:
            names = listed(info.name for info in missing)
            expects = f"; it expects {shortened(missing[0].type)}" if len(missing) == 1 else ""
            raise FeedError(f"No value is fed for the input{'s' * (len(missing) > 1)} {names}{expects}.")
        return [checked_feed(info, feeds.get(info.name)) for info in inputs]

    def run(self, feeds: Mapping[str, Value]) -> list[Value]:
        return self.execute(self.inputs_from(feeds))

    def execute(self, inputs: list[Value], observer: Observer | None = None) -> list[Value]:
        try:
            with np.errstate(all="ignore"), self.limited():
                return owned(self.plan.run(inputs, observer), inputs)
        except RunError as error:
            if observer is None and (violation := self._violation(inputs)):
                about = {"node": error.node, "operator": error.operator}
                raise ConstraintError(f"{violation} {error}", **about, input_types=error.input_types) from error
            raise

    def limited(self) -> AbstractContextManager[None]:
        return blas_limit(self.threads) if self._needs_limit else nullcontext()

    def _violation(self, inputs: list[Value]) -> str | None:
        """The constraint on sizes that the feeds break. It is looked for after a failure, so it can stop no run."""
        from onnxloom.shapes.inference import infer_graph

        opaque = dict.fromkeys(self.planner.operators, lambda *_, **__: None)
        shapes = {name: x.shape for name, x in zip(self.graph.input_names, inputs, strict=True) if hasattr(x, "shape")}
        return infer_graph(self.graph, lenient=True, rules=opaque).violation(shapes)
