"""Makes a session's programs. It parses the model only when it must."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING

from onnxloom.compat.environment import process
from onnxloom.compiler.targets.target import host_target
from onnxloom.executable.signature import NodeArg
from onnxloom.forks import delaying_forks
from onnxloom.opset.randomness import Streams
from onnxloom.runtime.compiled import CompiledGraph, Engine
from onnxloom.runtime.compiled_program import CompiledProgram
from onnxloom.runtime.source import Source
from onnxloom.runtime.store import Store
from onnxloom.state.pairs import usual_pairs

if TYPE_CHECKING:
    from onnxloom.graph.load import ModelSource
    from onnxloom.graph.model import Graph, Model
    from onnxloom.runtime.model import ParsedModel
    from onnxloom.runtime.planner import Operators
    from onnxloom.runtime.program import NumpyProgram


class LazyModel:
    def __init__(self, given: ModelSource | Model | Source, operators: Operators, zipmap: bool, threads: int) -> None:
        self.streams = Streams(process.seed)
        self._given, self._options = given, (operators, zipmap, threads, self.streams)
        self._parsed: ParsedModel | None = None
        self._lock = threading.Lock()

    @property
    def parsed(self) -> ParsedModel:
        if self._parsed is None:
            with delaying_forks(), self._lock:
                self._parsed = self._parsed or self._parse()
        return self._parsed

    def _parse(self) -> ParsedModel:
        from onnxloom.runtime.model import ParsedModel

        parsed = ParsedModel(self._given.model() if isinstance(self._given, Source) else self._given, *self._options)
        self._given = parsed.model
        return parsed

    def program(self, outputs: Sequence[str], overridden: frozenset[str]) -> NumpyProgram:
        parsed = self.parsed
        is_main = not overridden and outputs == parsed.graph.output_names
        return parsed.main if is_main else parsed.program(outputs, overridden)


class NumpyPrograms:
    def __init__(self, given: ModelSource | Model | Source, operators: Operators, zipmap: bool, threads: int) -> None:
        self.model = LazyModel(given, operators, zipmap, threads)
        self.signature = self.model.parsed.signature()
        self.source: Source | Model = self.model.parsed.model

    def program(self, outputs: tuple[str, ...], overridden: frozenset[str], _missing: frozenset[str]) -> NumpyProgram:
        return self.model.program(outputs, overridden)

    def fastest(self, written: NumpyProgram, _request: object, _donated: Mapping[str, str]) -> NumpyProgram:
        return written

    @cached_property
    def outputs(self) -> tuple[NodeArg, ...]:
        with delaying_forks():
            return self.model.parsed.inferred_outputs()


class CompiledPrograms:
    def __init__(self, source: Source, operators: Operators, zipmap: bool, threads: int, matmul_precision: str) -> None:
        target, self.source = host_target(), source
        assert target is not None
        target = target._replace(matmul_precision=matmul_precision)
        model = self.model = LazyModel(self.source, operators, zipmap, threads)
        store = Store(self.source, (zipmap, sorted(operators), model.streams.seed is None), target)
        # Whether the user's own kernels fit their nodes is not for an earlier process to say.
        self.signature = model.parsed.signature() if operators else store.signature(lambda: model.parsed.signature())
        self.source.settle()
        self._engine, self._positions = (
            Engine(store, operators, threads, model.streams, set()),
            {arg.name: position for position, arg in enumerate(self.signature.outputs)},
        )
        types = [info.type for info in self.signature.needed]
        self._main = CompiledGraph(self._engine, (), types, lambda: model.parsed.simplified(model.parsed.main.graph))
        # A decoder mostly runs in a stream, which has a program of its own.
        if not usual_pairs(self.signature):
            self._main.prepare()

    @cached_property
    def outputs(self) -> tuple[NodeArg, ...]:
        with delaying_forks():
            return self._engine.store.outputs(lambda: self.model.parsed.inferred_outputs())

    def program(self, outputs: tuple[str, ...], overridden: frozenset[str], missing: frozenset[str]) -> CompiledProgram:
        """Any of the model's outputs come from one executable, unless that needs what these can do without."""
        model, engine, needed = self.model, self._engine, self.signature.needed
        as_written = cache(lambda: model.program(outputs, overridden))

        alone = cache(lambda: self.fastest(as_written(), (outputs, sorted(overridden)), {}))
        is_all = set(outputs) == self._positions.keys()
        can_share = is_all or (not engine.operators and missing.isdisjoint(info.name for info in needed))
        if not can_share or overridden or not self._positions.keys() >= set(outputs):
            return alone()
        positions = tuple(map(self._positions.__getitem__, outputs))
        return CompiledProgram(self._main, needed, positions, as_written, None if is_all else alone)

    def fastest(self, written: NumpyProgram, request: object, donated: Mapping[str, str]) -> CompiledProgram:
        """With an executable of its own, known by `request`. It may overwrite the inputs `donated` to its outputs."""
        parsed, graph = self.model.parsed, written.graph
        places = {position: donated[name] for position, name in enumerate(graph.output_names) if name in donated}

        def simplified() -> Graph:
            from onnxloom.state.updates import with_shared_caches

            return parsed.simplified(with_shared_caches(graph, donated, parsed.operators))

        types, request = [info.type for info in graph.inputs], (request, sorted(donated.items()))
        compiled = CompiledGraph(self._engine, request, types, simplified, places)
        return CompiledProgram(compiled, graph.inputs, tuple(range(len(graph.outputs))), lambda: written)
