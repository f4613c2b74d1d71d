"""Encodes a finished program as the steps of an executable: its regions, and what its host does between them."""

import pickle
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from onnxloom.compiler.encoding.calls import origin_of
from onnxloom.compiler.encoding.constants import Constants
from onnxloom.compiler.encoding.region import region_step
from onnxloom.compiler.entry.python_text import text_codes, zip_map
from onnxloom.compiler.entry.table import entries
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.program import HostCall, Kind, Program, Region
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import abbreviating
from onnxloom.executable import format
from onnxloom.executable.format import Executable, HostStep
from onnxloom.kernels.ml.maps import zipmap_keys
from onnxloom.values import STRING


class Encoder:
    """The executables that it makes share its `constants` and its table of `functions`."""

    def __init__(self, target: Target, constants: Constants) -> None:
        self.target, self.constants = target, constants
        self._numbers = {code: number for number, code in enumerate(entries(target))}

    @property
    def functions(self) -> list[Code]:
        return list(self._numbers)

    def executable(self, program: Program) -> Executable:
        """It has no image yet, and no name for its first pool."""
        with abbreviating():
            steps = tuple(self._steps(program))
        read = {*program.outputs, *(name for step in steps for name in step.inputs)}
        constants = {name: self.constants.stored(array) for name, array in program.constants.items() if name in read}
        aliased = (
            step.inputs[given] for step in program.body if isinstance(step, Region) for given in step.aliases.values()
        )
        donated = tuple(port.name for port in aliased)
        plan = format.HostProgram(program.inputs, constants, steps, program.outputs, donated)
        pools = ("", *self.constants.borrowed)
        return Executable(str(self.target), program.variant, plan, pools, self.constants.pieces, None)

    def _number_of(self, code: Code) -> int:
        return self._numbers.setdefault(code, len(self._numbers))

    def _steps(self, program: Program) -> Iterator[HostStep]:
        read = {port.name for item in program.body if isinstance(item, Region) for port in item.inputs.values()}
        for _, group in groupby(program.body, type):
            coded: list[HostCall] = []
            for item in group:
                if isinstance(item, Region):
                    yield region_step(item, program, self.constants, self._number_of)
                    continue
                assert isinstance(item, HostCall)
                if item.kind is not Kind.CODES:
                    origins = (origin_of(item.nodes[0], inputs=True),)
                    yield HostStep(self._action(item, program), item.inputs, item.node.outputs, origins)
                elif item.node.outputs[0] in read:
                    coded.append(item)
            # Only regions read codes, so one step can look up all that the next one needs.
            if coded:
                yield self._text_codes(coded, program)

    def _text_codes(self, calls: Sequence[HostCall], program: Program) -> HostStep:
        action = format.TextCodes(self._number_of(text_codes(self.target)), np.array([*program.words], STRING))
        origins = tuple(dict.fromkeys(origin_of(call.nodes[0]) for call in calls))
        return HostStep(action, tuple(c.inputs[0] for c in calls), tuple(c.node.outputs[0] for c in calls), origins)

    def _action(self, call: HostCall, program: Program) -> format.Action:
        match call.kind:
            case Kind.LABELS:
                return format.Labels(np.array([*program.words], STRING))
            case Kind.ZIPMAP:
                return format.ZipMap(self._number_of(zip_map(self.target)), zipmap_keys(call.node))
            case Kind.SEED:
                return format.RunSeed()
        node = pickle.dumps((call.kind.name, call.node), pickle.HIGHEST_PROTOCOL)
        return format.Foreign(node, call.reason, call.is_numeric)
