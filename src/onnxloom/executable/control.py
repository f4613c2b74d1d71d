"""If and Loop around bodies that are callable. The NumPy engine's kernels are these too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from onnxloom.executable.plan import Observer
from onnxloom.executable.stopping import stop_if_asked, stoppable
from onnxloom.values import Tensor, TensorType, Value, ValueType, single, type_of

_TRUE = np.array(True)
_TRUE.flags.writeable = False
# From the types of a body's inputs: for each output from the given one on, a stack of zero such outputs.
EmptyStacks = Callable[[Sequence[ValueType | None], int], Sequence[Tensor]]


class Runnable(Protocol):
    input_names: tuple[str, ...]

    def run(self, inputs: Sequence[Value], observer: Observer | None = None) -> list[Value]: ...


@dataclass(slots=True)
class Body:
    """The plan of the subgraph in `attribute`, with the outer values that it reads."""

    attribute: str
    plan: Runnable
    outer_values: Sequence[Value]
    observer: Observer | None
    empty_stacks: EmptyStacks

    def __call__(self, *inputs: Value) -> list[Value]:
        if stoppable:
            stop_if_asked()
        values = [*inputs, *self.outer_values]
        if self.observer is None:
            return self.plan.run(values)
        self.observer.begin_body(self.attribute, self.plan.input_names, values)
        results = self.plan.run(values, self.observer)
        self.observer.end_body()
        return results


def if_(condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if single(condition, "condition") else else_branch)())


def loop(count: Tensor | None = None, condition: Tensor | None = None, *states: Value, body: Body) -> tuple[Any, ...]:
    limit = np.inf if count is None else single(count, "trip count")
    going = _TRUE if condition is None else condition
    turns: list[list[Value]] = []
    carried, turn = list(states), 0
    # With no condition given, the specification ignores the one that the body computes.
    while turn < limit and (condition is None or single(going, "condition")):
        going, *results = body(np.array(turn, np.int64), going, *carried)
        carried, turn = results[: len(states)], turn + 1
        if len(results) > len(states):
            turns.append(results[len(states) :])
            for first, latest in zip(turns[0], turns[-1], strict=True):
                if latest.shape != first.shape:
                    raise changed_shape(first.shape, latest.shape)
    if turn == 0:
        types = [TensorType(np.dtype(np.int64), ()), *map(type_of, (going, *states))]
        return (*states, *body.empty_stacks(types, 1 + len(states)))
    return (*carried, *(np.stack(column) for column in zip(*turns, strict=True)))


def changed_shape(before: tuple[int, ...], after: tuple[int, ...]) -> ValueError:
    return ValueError(f"a scanned output changes shape from {list(before)} to {list(after)}")
