"""A program on the compiled engine, with a short way through for feeds like some that it has seen."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxloom.errors import OnnxLoomError, RunError
from onnxloom.graph.model import Graph
from onnxloom.graph.types import STRING, Value
from onnxloom.runtime.blas import blas_limit, needs_limit
from onnxloom.runtime.plan import Observer
from onnxloom.runtime.planner import Planner
from onnxloom.runtime.program import Program
from onnxloom.runtime.results import owned

if TYPE_CHECKING:
    from onnxloom.runtime.compiler import CompiledGraph, CompiledPlan

Shortcut = Callable[..., list[Value]]
_MOST_SHORTCUTS = 256
_ndarray = np.ndarray


class CompiledProgram(Program):
    """The graph is checked and planned as written at once, and compiled on its first run."""

    def __init__(self, graph: Graph, planner: Planner, threads: int, opsets: Mapping[str, int]) -> None:
        super().__init__(graph, planner, threads)
        self._opsets = opsets
        self._names = graph.input_names
        self._only_name = self._names[0] if len(self._names) == 1 else None
        self._shortcuts: dict[Any, Shortcut] = {}

    @cached_property
    def _compiled(self) -> CompiledGraph:
        from onnxloom.passes.simplify import simplify
        from onnxloom.runtime.compiler import CompiledGraph

        simplified = simplify(self.graph, self._opsets, self.planner.operators, for_compiler=True)
        return CompiledGraph(simplified, self.planner, self.threads)

    def run(self, feeds: Mapping[str, Value]) -> list[Value]:
        """Arrays with the shapes, strides and dtypes of feeds that passed the checks would pass them too."""
        try:
            if self._only_name is not None:
                x = feeds.get(self._only_name)
                if type(x) is _ndarray and (shortcut := self._shortcuts.get((x.shape, x.strides, x.dtype))):
                    return shortcut(x)
            elif shortcut := self._shortcuts.get(_key_of(inputs := list(map(feeds.get, self._names)))):
                return shortcut(*inputs)
        except OnnxLoomError:
            pass
        inputs = self.inputs_from(feeds)
        results = self.execute(inputs)
        as_fed = all(type(x) is _ndarray and x is feeds.get(n) for n, x in zip(self._names, inputs, strict=True))
        if as_fed and (compiled := self._compiled.plan_that_served(inputs)):
            self._add_shortcut(compiled, inputs)
        return results

    def execute(self, inputs: list[Value], observer: Observer | None = None) -> list[Value]:
        try:
            with np.errstate(all="ignore"), self.limited():
                return owned(self._compiled.run(inputs, observer), inputs)
        except RunError:
            pass
        # Its error speaks of the model's own nodes.
        return super().execute(inputs, observer)

    def _add_shortcut(self, compiled: CompiledPlan, inputs: list[Value]) -> None:
        if len(self._shortcuts) >= _MOST_SHORTCUTS:
            self._shortcuts.clear()
        key = _key_of(inputs)
        try:
            self._shortcuts[key[0] if self._only_name else key] = _one_call(compiled, inputs) or self._steps(
                compiled, inputs
            )
        except OnnxLoomError:
            return

    def _steps(self, compiled: CompiledPlan, inputs: list[Value]) -> Shortcut:
        plan, texts = compiled.plan, [position for position, x in enumerate(inputs) if x.dtype == STRING]
        on_host = (step for step, region in zip(plan.steps, compiled.regions, strict=True) if region is None)
        limited = needs_limit((node for step in on_host for node in step.nodes), self.threads)
        threads, no_limit = self.threads, nullcontext()

        @np.errstate(all="ignore")
        def run(*given: Value) -> list[Value]:
            for position in texts:
                if set(map(type, given[position].ravel().tolist())) != {str}:
                    raise OnnxLoomError("Not every element is text.")
            with blas_limit(threads) if limited else no_limit:
                return owned(plan.run(given), given)

        return run


def _key_of(inputs: list[Value]) -> tuple[Any, ...]:
    return tuple([(x.shape, x.strides, x.dtype) if type(x) is _ndarray else None for x in inputs])


def _one_call(compiled: CompiledPlan, inputs: list[Value]) -> Shortcut | None:
    """If the whole plan is one native call on numbers, that call."""
    plan, (region, *others) = compiled.plan, compiled.regions or [None]
    if region is None or others or any(x.dtype == STRING for x in inputs):
        return None
    step = plan.steps[0]
    if len(set(plan.outputs)) < len(plan.outputs) or not set(plan.outputs) <= set(step.outputs):
        return None
    taken = [plan.input_names.index(name) for name in region.input_names]
    given = [step.outputs.index(slot) for slot in plan.outputs]
    launch = region.launch_for([inputs[position] for position in taken])
    if taken == list(range(len(inputs))) and given == list(range(len(step.outputs))):
        return launch
    return lambda *arrays: list(_picked(launch(*_picked(arrays, taken)), given))


def _picked(items: Any, positions: list[int]) -> Any:
    return itemgetter(*positions)(items) if len(positions) > 1 else [items[position] for position in positions]
