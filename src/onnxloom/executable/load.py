"""From an executable, its code and its constant pools to plans that run."""

import math
import os
from collections.abc import Callable, Collection, Sequence

import numpy as np

from onnxloom.executable import format
from onnxloom.executable.abi import ALWAYS, output_bit
from onnxloom.executable.arenas import address_of
from onnxloom.executable.format import Executable, Variant
from onnxloom.executable.image import Functions
from onnxloom.executable.launch import Launcher
from onnxloom.executable.plan import AssumptionError, Plan, Step
from onnxloom.executable.python_api import object_function, python_table
from onnxloom.executable.workers import Entries
from onnxloom.values import Tensor, Value

# Makes a step of a node that the executable leaves to a session.
Host = Callable[[format.Foreign], Step]


class Loaded:
    def __init__(
        self,
        executable: Executable,
        functions: Functions,
        pools: Sequence[Tensor],
        threads: int,
        host: Host | None = None,
    ) -> None:
        self.executable = executable
        self._entries = Entries(functions)
        self._pools = pools
        self._host = host
        self._givens = np.array([threads, *map(address_of, pools)], np.int64)
        self._foreign: dict[format.Foreign, Step] = {}

    def plan(self, positions: Sequence[int]) -> Plan:
        """For some of the outputs. What only the others need is left out."""
        program = self.executable.program
        outputs = tuple(program.outputs[position] for position in positions)
        is_whole = set(outputs) == set(program.outputs)
        needed = set(outputs)
        steps = []
        for step in reversed(program.steps):
            # Later regions rely on the guards of earlier ones.
            if is_whole or not needed.isdisjoint(step.outputs) or isinstance(step.action, format.NativeCall):
                steps.append(self._step(step, step.outputs if is_whole else needed))
                needed.update(step.inputs)
        constants = {name: self._array(item) for name, item in program.constants.items() if name in needed}
        return Plan(program.inputs, constants, reversed(steps), outputs)

    def _array(self, item: format.PooledArray | Tensor) -> Tensor:
        if not isinstance(item, format.PooledArray):
            return item
        size = math.prod(item.shape) * item.dtype.itemsize
        return self._pools[item.pool][item.offset : item.offset + size].view(item.dtype).reshape(item.shape)

    def _step(self, step: format.HostStep, needed: Collection[str]) -> Step:
        action = step.action
        wiring = (step.inputs, step.outputs, step.origins)
        if isinstance(action, format.Foreign):
            assert self._host is not None
            if action not in self._foreign:
                self._foreign[action] = self._host(action)
            own = self._foreign[action]
            return own._replace(input_names=step.inputs, output_names=step.outputs, nodes=step.origins)
        if isinstance(action, format.NativeCall):
            bits = {output_bit(number) for number, name in enumerate(step.outputs) if name in needed}
            launcher = Launcher(action, self._entries, self._givens, ALWAYS + sum(bits), self._pools)
            run = launcher.run_to_end if action.late else launcher.run
            return Step(run, *wiring, "native", nested=True, exact=True)
        kernel, label = self._kernel(action)
        return Step(kernel, *wiring, f"native:{label}", exact=True)

    def _kernel(self, action: format.Action) -> tuple[Callable[..., tuple[Value, ...]], str]:
        match action:
            case format.TextCodes(function, words):
                return self._text_codes(function, words), "text codes"
            case format.Labels(words):
                return lambda codes: (words.take(codes) if codes.ndim else words[int(codes), ...].copy(),), "labels"
            case format.ZipMap(function, keys):
                return self._zip_map(function, keys), "zipmap"
        assert isinstance(action, format.RunSeed)
        return lambda: (np.array(int.from_bytes(os.urandom(8), signed=True), np.int64),), "seed"

    def _text_codes(self, function: int, words: Tensor) -> Callable[..., tuple[Value, ...]]:
        functions = self._entries.functions
        python = python_table()
        call = object_function(functions.addresses[function])
        codes = {w: i for i, w in enumerate(words.tolist())}

        def run(*texts: Value, _code: object = functions) -> tuple[Value, ...]:
            results = call(python, codes, texts) or call(python, codes, tuple(map(_dense, texts)))
            if results is None:
                raise AssumptionError("a value that should be text is not")
            return results

        return run

    def _zip_map(self, function: int, keys: Tensor) -> Callable[..., tuple[Value, ...]]:
        functions = self._entries.functions
        python = python_table()
        listed = keys.tolist()
        call = object_function(functions.addresses[function])
        parts = (dict.fromkeys(listed), *listed)

        def run(scores: Value, *, _code: object = functions) -> tuple[Value, ...]:
            maps = call(python, parts, scores)
            if maps is None:
                maps = call(python, parts, _dense(scores))
            if maps is None:
                raise AssumptionError("the scores of a ZipMap do not fit its labels")
            return (maps,)

        return run


def _dense(x: Value) -> Value:
    return np.asarray(x, order="C") if type(x) is np.ndarray else x


def fits(variant: Variant, inputs: Sequence[Value]) -> bool:
    sizes: dict[int | str, int] = {}
    for expected, x in zip(variant, inputs, strict=True):
        if (expected is not None) != (type(x) is np.ndarray):
            return False
        if expected is not None:
            if x.dtype != expected[0] or x.ndim != len(expected[1]):
                return False
            for size, actual in zip(expected[1], x.shape, strict=True):
                if actual != (size if type(size) is int else sizes.setdefault(size, actual)):
                    return False
    return True
