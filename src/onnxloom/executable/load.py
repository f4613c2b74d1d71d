"""From an executable, its code and its banks to plans that run."""

import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from onnxloom.executable import format
from onnxloom.executable.abi import OUTPUT_BITS
from onnxloom.executable.arenas import address_of
from onnxloom.executable.control import Body, if_, loop
from onnxloom.executable.format import Executable, Program, Variant
from onnxloom.executable.image import Functions
from onnxloom.executable.launch import Launcher
from onnxloom.executable.plan import AssumptionError, Observer, Plan, Step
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
        banks: Sequence[Tensor],
        threads: int,
        host: Host | None = None,
    ) -> None:
        self.executable, self._entries, self._banks, self._host = executable, Entries(functions), banks, host
        self._givens = np.array([threads, *map(address_of, banks)], np.int64)
        self._foreign: dict[format.Foreign, Step] = {}

    def plan(self, positions: Sequence[int]) -> Plan:
        """For some of the outputs. What only the others need is left out."""
        program = self.executable.program
        outputs = tuple(program.outputs[position] for position in positions)
        return self._plan(program._replace(outputs=outputs), whole=set(outputs) == set(program.outputs))

    def _plan(self, program: Program, *, whole: bool = True) -> Plan:
        needed, steps = set(program.outputs), []
        for step in reversed(program.steps):
            # A region with no output is there for its guards.
            if whole or not needed.isdisjoint(step.outputs) or not step.outputs:
                steps.append(self._step(step, step.outputs if whole else needed))
                needed.update(step.inputs)
        constants = {name: self._array(item) for name, item in program.constants.items() if name in needed}
        return Plan(program.inputs, constants, reversed(steps), program.outputs)

    def _array(self, item: format.Stored | Tensor) -> Tensor:
        if not isinstance(item, format.Stored):
            return item
        size = math.prod(item.shape) * item.dtype.itemsize
        return self._banks[item.bank][item.offset : item.offset + size].view(item.dtype).reshape(item.shape)

    def _step(self, step: format.Step, needed: Collection[str]) -> Step:
        action, wiring = step.action, (step.inputs, step.outputs, step.origins)
        if isinstance(action, format.Foreign):
            assert self._host is not None
            if action not in self._foreign:
                self._foreign[action] = self._host(action)
            own = self._foreign[action]
            return own._replace(input_names=step.inputs, output_names=step.outputs, nodes=step.origins)
        if isinstance(action, format.Region):
            bits = {1 << min(bit, OUTPUT_BITS - 1) for bit, name in enumerate(step.outputs) if name in needed}
            launcher = Launcher(action, self._entries, self._givens, sum(bits) or -1, self._banks)
            return Step(launcher.run, *wiring, "native", nested=True, exact=True)
        kernel, label = self._kernel(action)
        nested = isinstance(action, format.Branch | format.Loop)
        return Step(kernel, *wiring, f"native:{label}", nested=nested, exact=not nested)

    def _kernel(self, action: format.Action) -> tuple[Callable[..., tuple[Value, ...]], str]:
        match action:
            case format.TextCodes(function, words):
                return self._text_codes(function, words), "text codes"
            case format.Labels(words):
                return lambda codes: (words.take(codes) if codes.ndim else words[int(codes), ...].copy(),), "labels"
            case format.ZipMap(function, keys):
                return self._zip_map(function, keys), "zipmap"
            case format.Measure():
                return lambda count: (np.empty((count.item(), 0)),), "size"
            case format.RunSeed():
                return lambda: (np.array(int.from_bytes(os.urandom(8), signed=True), np.int64),), "seed"
            case format.Branch(then, otherwise):
                return _branch(self._plan(then), self._plan(otherwise)), "if"
        assert isinstance(action, format.Loop)
        return _loop(self._plan(action.body), action), "turns"

    def _text_codes(self, function: int, words: Tensor) -> Callable[..., tuple[Value, ...]]:
        functions, python = self._entries.functions, python_table()
        call, codes = object_function(functions.addresses[function]), {w: i for i, w in enumerate(words.tolist())}

        def run(*texts: Value, _code: object = functions) -> tuple[Value, ...]:
            results = call(python, codes, texts) or call(python, codes, tuple(map(_dense, texts)))
            if results is None:
                raise AssumptionError("a value that should be text is not")
            return results

        return run

    def _zip_map(self, function: int, keys: Tensor) -> Callable[..., tuple[Value, ...]]:
        functions, python, listed = self._entries.functions, python_table(), keys.tolist()
        call, parts = object_function(functions.addresses[function]), (dict.fromkeys(listed), *listed)

        def run(scores: Value, *, _code: object = functions) -> tuple[Value, ...]:
            if (maps := call(python, parts, scores)) is None and (maps := call(python, parts, _dense(scores))) is None:
                raise AssumptionError("the scores of a ZipMap do not fit its labels")
            return (maps,)

        return run


def _dense(x: Value) -> Value:
    return np.asarray(x, order="C") if type(x) is np.ndarray else x


def _no_stacks(*_: Any) -> Sequence[Tensor]:
    raise AssumptionError("a Loop makes no turn, and only its body would show the shape of its results")


def _branch(then: Plan, otherwise: Plan) -> Callable[..., tuple[Value, ...]]:
    def run(condition: Tensor, *outer: Value, observer: Observer | None = None) -> tuple[Value, ...]:
        plans = {"then_branch": then, "else_branch": otherwise}
        return if_(condition, **{name: Body(name, plan, outer, observer, _no_stacks) for name, plan in plans.items()})

    return run


def _loop(body: Plan, action: format.Loop) -> Callable[..., tuple[Value, ...]]:
    count, stacks = 2 + action.n_states, action.empty_stacks

    def run(*inputs: Value, observer: Observer | None = None) -> tuple[Value, ...]:
        empty = _no_stacks if stacks is None else lambda *_: stacks
        return loop(*inputs[:count], body=Body("body", body, inputs[count:], observer, empty))

    return run


def all_steps(program: Program) -> Iterator[format.Step]:
    """Those of its bodies too."""
    for step in program.steps:
        yield step
        for part in step.action:
            yield from all_steps(part) if isinstance(part, Program) else ()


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
