"""A plan is a graph ready to run: kernels chosen, attributes bound, names turned into slots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from onnxloom.errors import OnnxLoomError, RunError
from onnxloom.graph.model import Node
from onnxloom.kernels.registry import Kernel, as_results, failed_node
from onnxloom.values import Value

# Omitted inputs read the first slot, which stays None. Unwanted outputs go to the second.
ABSENT, DISCARD = 0, 1


@dataclass(frozen=True, slots=True)
class Step:
    """One call. `nodes` is the node that it runs, or all those fused into it, and `label` names the kernel.

    A `nested` step runs plans of its own, and its kernel takes the observer as a keyword. If it has no
    `nodes`, the observer sees only the steps inside it.
    """

    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    released: tuple[int, ...]
    nodes: tuple[Node, ...]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    label: str
    nested: bool


class Observer(Protocol):
    """Watches a run. A body's steps come between the beginning and the end of the step that holds it."""

    def begin_step(self, step: Step, inputs: Sequence[Value]) -> None: ...

    def end_step(self, step: Step, outputs: Sequence[Value]) -> None: ...

    def begin_body(self, attribute: str, plan: Plan, inputs: Sequence[Value]) -> None:
        """One run of the graph in `attribute`: a branch, or one iteration."""

    def end_body(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Plan:
    """Takes the values of `input_names`: the graph's inputs, then the outer names that it reads."""

    steps: tuple[Step, ...]
    slots: tuple[Value, ...]
    input_names: tuple[str, ...]
    outputs: tuple[int, ...]

    def run(self, inputs: Sequence[Value], observer: Observer | None = None) -> list[Value]:
        """The outputs, which may share memory with the inputs and the model's constants."""
        values = [None, None, *inputs, *self.slots]
        for step in self.steps:
            arguments = [values[slot] for slot in step.inputs]
            try:
                if observer is None:
                    returned = step.kernel(*arguments)
                else:
                    if step.nodes:
                        observer.begin_step(step, arguments)
                    returned = step.kernel(*arguments, observer=observer) if step.nested else step.kernel(*arguments)
                if type(returned) is np.ndarray and len(step.outputs) == 1:
                    values[step.outputs[0]] = returned
                else:
                    _store(values, step.outputs, as_results(returned))
            except OnnxLoomError:
                raise
            except Exception as error:
                if not step.nodes:
                    raise RunError(f"Native code failed: {error!r:.200}.") from error
                raise failed_node(step.nodes[0], arguments, error) from error
            if observer is not None and step.nodes:
                observer.end_step(step, [values[slot] for slot in step.outputs])
            for slot in step.released:
                values[slot] = None
            arguments = returned = None  # type: ignore[assignment]
        return [values[slot] for slot in self.outputs]


def _store(values: list[Value], slots: tuple[int, ...], results: tuple[Value, ...]) -> None:
    if len(results) < len(slots):
        raise ValueError(f"it gave {len(results)} results for {len(slots)} outputs")
    for slot, result in zip(slots, results, strict=False):
        values[slot] = result
