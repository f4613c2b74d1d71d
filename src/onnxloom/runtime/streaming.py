"""The programs that all of a session's streams with the same state share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from onnxloom.executable.session import check_input_names
from onnxloom.forks import delaying_forks
from onnxloom.runtime.in_place import InPlaceProgram
from onnxloom.state.layout import lay_out
from onnxloom.state.stream import Step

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
        self.layout = lay_out(self._parsed.running, pairs, self._parsed.operators, last_only)
        self._steps: dict[object, Step] = {}

    def step_for(self, names: tuple[str, ...], fed: frozenset[str]) -> Step:
        key = names, fed - self._plain_inputs
        if (step := self._steps.get(key)) is None:
            check_input_names(self._maker.signature, key[1])
            with delaying_forks():
                step = self._new_step(*key)
            self._steps = dict([*self._steps.items(), (key, step)][-_MOST_STEPS:])
        return step

    def _new_step(self, names: tuple[str, ...], overridden: frozenset[str]) -> Step:
        layout, parsed = self.layout, self._parsed
        parsed.check_values(names)
        overridden |= layout.plain.keys()
        donated = {cache.updated: cache.buffer for group in layout.groups for cache in group.caches}
        lengths = (group.length for group in layout.groups if group.length)
        outputs = tuple(dict.fromkeys((*names, *layout.plain.values(), *lengths, *donated)))
        probes = tuple(dict.fromkeys(name for group in layout.groups for name in group.probes))
        written = parsed.program_of(layout.graph, outputs, overridden)
        program = self._maker.fastest(written, (self._key, outputs, sorted(overridden)), donated)
        run = InPlaceProgram(self._recorded(program), outputs, donated).run
        probing = parsed.program_of(layout.graph, probes, overridden)
        probe = self._maker.fastest(probing, (self._key, probes, sorted(overridden)), {}) if probes else probing
        return Step(outputs, run, probes, probe.run)
