"""From a graph to the program of an executable, and the functions that it calls."""

import pickle
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from onnxloom.compiler.constants import Constants
from onnxloom.compiler.entry.python_text import text_codes, zip_map
from onnxloom.compiler.entry.table import entries
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.lowered import HostCall, Kind, Lowered, origin_of
from onnxloom.compiler.partition import Part, partition
from onnxloom.compiler.region import region_step
from onnxloom.compiler.targets.target import Target
from onnxloom.executable import format
from onnxloom.executable.format import Program, Step
from onnxloom.kernels.ml.maps import zipmap_keys
from onnxloom.values import STRING


def build(lowered: Lowered, target: Target, constants: Constants) -> tuple[Program, list[Code]]:
    builder = _ProgramBuilder(target, constants)
    return builder.program(lowered), list(builder.functions)


class _ProgramBuilder:
    def __init__(self, target: Target, constants: Constants) -> None:
        self.target, self.constants = target, constants
        self.functions = {code: number for number, code in enumerate(entries(target))}

    def number_of(self, code: Code) -> int:
        return self.functions.setdefault(code, len(self.functions))

    def program(self, lowered: Lowered) -> Program:
        steps = tuple(self._steps(lowered))
        read = {*lowered.outputs, *(name for step in steps for name in step.inputs)}
        constants = {name: self.constants.stored(array) for name, array in lowered.constants.items() if name in read}
        return Program(lowered.inputs, constants, steps, lowered.outputs)

    def _steps(self, lowered: Lowered) -> Iterator[Step]:
        items = list(partition(lowered))
        read = {port.name for item in items if isinstance(item, Part) for port in item.inputs.values()}
        for is_part, group in groupby(items, lambda item: isinstance(item, Part)):
            calls = list(group)
            if is_part:
                yield from (
                    region_step(part, lowered.shapes, self.target, self.constants, self.number_of)
                    for part in calls
                    if isinstance(part, Part)
                )
                continue
            hosts = [call for call in calls if isinstance(call, HostCall)]
            for call in (call for call in hosts if call.kind is not Kind.CODES):
                yield Step(
                    self._action(call, lowered), call.inputs, call.node.outputs, (origin_of(call.origin, inputs=True),)
                )
            # Only regions read codes, so one step can look up all that the next one needs.
            if coded := [call for call in hosts if call.kind is Kind.CODES and call.node.outputs[0] in read]:
                yield self._text_codes(coded, lowered)

    def _text_codes(self, calls: Sequence[HostCall], lowered: Lowered) -> Step:
        action = format.TextCodes(self.number_of(text_codes(self.target)), np.array([*lowered.words], STRING))
        origins = tuple(dict.fromkeys(origin_of(call.origin) for call in calls))
        return Step(action, tuple(c.inputs[0] for c in calls), tuple(c.node.outputs[0] for c in calls), origins)

    def _action(self, call: HostCall, lowered: Lowered) -> format.Action:
        match call.kind:
            case Kind.LABELS:
                return format.Labels(np.array([*lowered.words], STRING))
            case Kind.ZIPMAP:
                return format.ZipMap(self.number_of(zip_map(self.target)), zipmap_keys(call.node))
            case Kind.MEASURE:
                return format.Measure()
            case Kind.SEED:
                return format.RunSeed()
            case Kind.IF:
                return format.Branch(*map(self.program, call.bodies))
            case Kind.LOOP:
                n_states = len(call.node.inputs[2:])
                return format.Loop(self.program(call.bodies[0]), n_states, call.bodies[0].empty_stacks(1 + n_states))
        return format.Foreign(pickle.dumps((call.kind.name, call.node), pickle.HIGHEST_PROTOCOL), call.reason)
