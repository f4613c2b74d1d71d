"""Runs a plan on feeds that need no checking in Python. For one row, the checks would take longer than the run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxloom.executable import format
from onnxloom.executable.format import Executable, HostProgram, Variant
from onnxloom.executable.load import fits
from onnxloom.executable.plan import AssumptionError, Plan, picker
from onnxloom.executable.results import owned
from onnxloom.values import STRING, Value


class Shortcut:
    """`plan` gives some outputs of `program`, whose inputs are the feeds of these `names`.

    Native code checks the arrays that it reads. If it reads them all, any feeds may be tried. Otherwise they must have
    the types of the last ones that were `noted` to pass the checks. So too for a general program, which would
    otherwise go on taking feeds that have a quicker one. An input that only shows a size of its own, as the number of
    tokens in a stream does, is checked here.
    """

    def __init__(self, executable: Executable, plan: Plan, names: Sequence[str], *, is_general: bool = False) -> None:
        program = executable.program
        self._run = plan.run
        self._pick = picker(names)
        made = {name for step in plan.steps for name in step.output_names}
        steps = [step for step in program.steps if not made.isdisjoint(step.outputs)]
        read = {name for step in steps for name in step.inputs[: _n_checked(step)]}
        unread = [place for place, name in enumerate(program.inputs) if name not in read]
        # A user's kernel must not run twice, as it would if the long way followed.
        self._is_native = not any(isinstance(step.action, format.Foreign) for step in program.steps)
        self._is_checked = self._is_native and not is_general and _stand_alone(executable.variant, unread)
        self._unread, self._pick_unread = tuple(executable.variant[place] for place in unread), picker(unread)
        self._is_fresh = _are_fresh(program, plan.output_names)
        self._types: list[Any] | None = None
        self._has_text = False

    def note(self, inputs: Sequence[Value]) -> None:
        if all(type(x) is np.ndarray for x in inputs):
            # The elements of an array of objects need checking too.
            self._types = _types_of(inputs)
            self._has_text = any(x.dtype == STRING for x in inputs)

    def has_noted(self, inputs: Sequence[Value]) -> bool:
        return _types_of(inputs) == self._types

    def run(self, feeds: Mapping[str, Value]) -> list[Value] | None:
        """None leaves the feeds to the long way, which converts them or words their fault."""
        try:
            inputs = self._pick(feeds)
            if self._is_checked:
                is_valid = not self._unread or fits(self._unread, self._pick_unread(inputs))
            else:
                is_valid = self._is_native and not self._has_text and self.has_noted(inputs)
            if is_valid:
                return self._run(inputs) if self._is_fresh else owned(self._run(inputs), inputs)
        except (AssumptionError, KeyError):
            pass
        return None

    def owned(self, results: list[Value], inputs: Sequence[Value]) -> list[Value]:
        return results if self._is_fresh else owned(results, inputs)


def _types_of(inputs: Sequence[Value]) -> list[Any]:
    return [type(x) is np.ndarray and (x.dtype, x.shape) for x in inputs]


def _stand_alone(variant: Variant, places: Sequence[int]) -> bool:
    """Whether these inputs are arrays of numbers that share no size with the others."""
    others = {size for place, x in enumerate(variant) if x and place not in places for size in x[1]}
    shared = {size for size in others if isinstance(size, str)}
    return all((x := variant[place]) and x[0] != STRING and shared.isdisjoint(x[1]) for place in places)


def _n_checked(step: format.HostStep) -> int:
    if isinstance(step.action, format.NativeCall):
        return step.action.n_read
    return len(step.inputs) if isinstance(step.action, format.TextCodes) else 0


def _are_fresh(program: HostProgram, outputs: Sequence[str]) -> bool:
    """Whether each is a new array or a donated one, and none comes twice."""
    makers = format.NativeCall | format.Labels | format.ZipMap
    fresh = {name for step in program.steps if isinstance(step.action, makers) for name in step.outputs}
    return len(fresh.union(program.donated).intersection(outputs)) == len(outputs)
