"""A subgraph as the callable that the kernel of its node takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from onnxloom.executable.plan import Observer
from onnxloom.executable.stopping import stop_if_asked, stoppable
from onnxloom.values import Tensor, Value, ValueType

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
