"""The programs that all of a session's streams with the same state share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxloom.errors import FeedError, quoted
from onnxloom.executable.feeds import checked_feeds
from onnxloom.executable.session import check_input_names
from onnxloom.forks import delaying_forks
from onnxloom.runtime.in_place import InPlaceProgram
from onnxloom.state.branches import branches_of
from onnxloom.state.layout import lay_out
from onnxloom.state.stream import Step
from onnxloom.values import Value

if TYPE_CHECKING:
    from onnxloom.runtime.programs import CompiledPrograms, NumpyPrograms

_MOST_STEPS = 8


class StreamPrograms:
    """`pairs` has the output for each state input. `recorded` wraps a program for onnxruntime's profiling."""

    def __init__(
        self, maker: "CompiledPrograms | NumpyPrograms", pairs: Mapping[str, str], last_only: str | None, recorded: Any
    ) -> None:
        self._maker, self._recorded, self._parsed = maker, recorded, maker.model.parsed
        self._key = "stream", tuple(pairs.items()), last_only
        self._plain_inputs = frozenset(arg.name for arg in maker.signature.inputs)
        graph, own = self._parsed.running, self._parsed.operators
        branches = branches_of(graph, pairs, own)
        # A merged decoder has a layout for each branch.
        self._flag = branches.flag if branches else None
        graphs = branches.graphs if branches else (graph,)
        self._layouts = [lay_out(each, pairs, own, last_only, is_branch=bool(branches)) for each in graphs]
        self._steps: dict[object, Step] = {}

    def step_for(self, names: tuple[str, ...], feeds: Mapping[str, Value]) -> Step:
        key = self._branch(feeds), names, frozenset(feeds) - self._plain_inputs
        if (step := self._steps.get(key)) is None:
            check_input_names(self._maker.signature, key[2])
            with delaying_forks():
                step = self._new_step(*key)
            self._steps = dict([*self._steps.items(), (key, step)][-_MOST_STEPS:])
        return step

    def _branch(self, feeds: Mapping[str, Value]) -> int:
        if self._flag is None:
            return 0
        (flag,) = checked_feeds([self._flag], feeds)
        if np.size(flag) != 1:
            raise FeedError(f"The input {quoted(self._flag.name)} picks a branch, so it needs exactly one element.")
        return int(bool(flag))

    def _new_step(self, branch: int, names: tuple[str, ...], overridden: frozenset[str]) -> Step:
        layout, parsed = self._layouts[branch], self._parsed
        names = names or layout.graph.output_names
        parsed.check_values(names)
        overridden = overridden.union(layout.plain, layout.unchanged)
        donated = {cache.updated: cache.buffer for group in layout.groups for cache in group.caches}
        computed = (name for name in names if name not in (*layout.sliding, *layout.sliding.values()))
        lengths = (group.length for group in layout.groups if group.length)
        outputs = tuple(dict.fromkeys((*computed, *layout.plain.values(), *lengths, *donated)))
        probes = tuple(dict.fromkeys(name for group in layout.groups for name in group.probes))

        def program(values: tuple[str, ...], donated: Mapping[str, str]) -> Any:
            written = parsed.program_of(layout.graph, values, overridden)
            request = self._key, branch, values, sorted(overridden)
            return self._maker.fastest(written, request, donated) if values else written

        run = InPlaceProgram(self._recorded(program(outputs, donated)), outputs, donated).run
        return Step(layout, names, outputs, run, probes, program(probes, {}).run)
