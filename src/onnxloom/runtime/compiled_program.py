"""A program on the compiled engine, with a short way through for feeds like some that it has seen."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxloom.errors import OnnxLoomError, RunError
from onnxloom.graph.model import Graph
from onnxloom.runtime.plan import Observer
from onnxloom.runtime.planner import Planner
from onnxloom.runtime.program import Program
from onnxloom.runtime.results import owned
from onnxloom.values import Value

if TYPE_CHECKING:
    from onnxloom.runtime.compiler import CompiledGraph, CompiledPlan
    from onnxloom.runtime.shortcuts import Shortcut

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
        # Threads may get here together. Shortcuts point into the first one's constants, so it must stay.
        first: CompiledGraph = vars(self).setdefault("_compiled", CompiledGraph(simplified, self.planner, self.threads))
        return first

    def run(self, feeds: Mapping[str, Value]) -> list[Value]:
        """Arrays with the shapes, strides and dtypes of feeds that passed the checks would pass them too."""
        try:
            if self._only_name is not None:
                x = feeds.get(self._only_name)
                if type(x) is _ndarray and (shortcut := self._shortcuts.get((x.shape, x.strides, x.dtype))):
                    return shortcut(x)
            elif shortcut := self._shortcuts.get(_key_of(inputs := list(map(feeds.get, self._names)))):
                return shortcut(*inputs)
        except (OnnxLoomError, MemoryError):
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
        from onnxloom.runtime.shortcuts import make_shortcut

        if len(self._shortcuts) >= _MOST_SHORTCUTS:
            self._shortcuts.clear()
        key = _key_of(inputs)
        with suppress(OnnxLoomError):
            self._shortcuts[key if self._only_name is None else key[0]] = make_shortcut(compiled, inputs, self.threads)


def _key_of(inputs: list[Value]) -> tuple[Any, ...]:
    return tuple([(x.shape, x.strides, x.dtype) if type(x) is _ndarray else None for x in inputs])
