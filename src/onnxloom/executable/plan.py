"""A plan is steps ready to run, with their names turned into slots. Both engines run one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnxloom.errors import OnnxLoomError, RunError, sentence
from onnxloom.executable.stopping import stop_if_asked, stoppable
from onnxloom.values import STRING, Value, type_of


class AssumptionError(OnnxLoomError):
    """The values are not what compiled code assumes. Its text completes "The graph runs on NumPy because ...".

    If that `may_be_guess`, the general program may still take them.
    """

    def __init__(self, reason: str, *, may_be_guess: bool = False) -> None:
        super().__init__(reason)
        self.may_be_guess = may_be_guess


class BadIndexError(AssumptionError):
    def __init__(self, nodes: Sequence[NodeLike]) -> None:
        super().__init__("an index is out of range")
        self.nodes = nodes


class NodeLike(Protocol):
    """What a step knows of a node. It prints as a message names it."""

    @property
    def op_type(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def inputs(self) -> tuple[str, ...]: ...

    @property
    def outputs(self) -> tuple[str, ...]: ...


class Step(NamedTuple):
    """One call. `nodes` is the node that it runs, or all those fused into it, and `label` names the kernel.

    A `nested` step runs steps of its own, and its kernel takes the observer as a keyword. If it has no `nodes`, the
    observer sees only those. An `exact` kernel gives a tuple with a proper value for each output. `reason` says why
    the compiled engine leaves the node to NumPy.
    """

    kernel: Callable[..., Any]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    nodes: tuple[NodeLike, ...]
    label: str
    nested: bool = False
    exact: bool = False
    reason: str = ""


class Observer(Protocol):
    """Watches a run. A body's steps come between the beginning and the end of the step that holds it."""

    def begin_step(self, step: Step, inputs: Sequence[Value]) -> None: ...

    def end_step(self, step: Step, outputs: Sequence[Value]) -> None: ...

    def begin_body(self, attribute: str, input_names: Sequence[str], inputs: Sequence[Value]) -> None:
        """One run of the graph in `attribute`: a branch, or one iteration."""

    def end_body(self) -> None: ...


class Plan:
    """Each value has a slot, which is freed after its last use. An omitted input reads the first, which stays None."""

    def __init__(
        self, input_names: Sequence[str], constants: Mapping[str, Value], steps: Iterable[Step], outputs: Sequence[str]
    ) -> None:
        self.input_names = tuple(input_names)
        self.steps = tuple(steps)
        self.output_names = tuple(outputs)
        made = [name for step in self.steps for name in step.output_names]
        slots = {name: slot for slot, name in enumerate(("", *input_names, *constants, *made))} | {"": 0}
        last_use = {name: step for step in self.steps for name in (*step.input_names, *step.output_names)}
        self._constants = constants
        self._rest = (*constants.values(), *(None for _ in made))
        self._outputs = picker([slots[name] for name in outputs])
        self._calls = []
        first = 1 + len(input_names) + len(constants)
        kept = {"", *input_names, *constants, *outputs}
        for step in self.steps:
            own = slice(first, first + len(step.output_names))
            first = own.stop
            ended = {slots[n] for n in (*step.input_names, *step.output_names) if last_use[n] is step and n not in kept}
            ended.update(slot for slot, name in enumerate(step.output_names, own.start) if not name)
            arguments = picker([slots[name] for name in step.input_names])
            self._calls.append((step, step.kernel, arguments, step.exact, own, tuple(ended)))

    def because(self, reason: str) -> Plan:
        """The same plan, in which every step gives that reason."""
        steps = (step._replace(reason=reason) for step in self.steps)
        return Plan(self.input_names, self._constants, steps, self.output_names)

    def run(self, inputs: Sequence[Value], observer: Observer | None = None) -> list[Value]:
        """The outputs, which may share memory with the inputs and the model's constants."""
        values = [None, *inputs, *self._rest]
        for step, kernel, arguments, exact, own, ended in self._calls:
            if stoppable:
                stop_if_asked()
            try:
                if observer is not None:
                    values[own] = _observed(step, arguments(values), observer)
                elif exact:
                    values[own] = kernel(*arguments(values))
                else:
                    values[own] = _results_of(step, kernel(*arguments(values)))
            except OnnxLoomError:
                raise
            except Exception as error:
                if step.nodes:
                    raise failed_node(step.nodes[0], arguments(values), error) from error
                if isinstance(error, MemoryError):
                    raise AssumptionError("there is not enough memory") from None
                raise
            for slot in ended:
                values[slot] = None
        return [*self._outputs(values)]


def picker(keys: Sequence[Any]) -> Callable[[Any], Sequence[Value]]:
    """As `itemgetter`, which gives no sequence for fewer than two keys."""
    if len(keys) > 1:
        return itemgetter(*keys)
    if not keys:
        return lambda _: ()
    (key,) = keys
    if isinstance(key, int):
        return itemgetter(slice(key, key + 1))
    return lambda items: (items[key],)


def _observed(step: Step, arguments: Sequence[Value], observer: Observer) -> tuple[Value, ...]:
    if step.nodes:
        observer.begin_step(step, arguments)
    results = _results_of(step, step.kernel(*arguments, observer=observer) if step.nested else step.kernel(*arguments))
    if step.nodes:
        observer.end_step(step, results)
    return results


def _results_of(step: Step, returned: Any) -> tuple[Value, ...]:
    results = (returned,) if type(returned) is np.ndarray else as_results(returned)
    count = len(step.output_names)
    if len(results) < count:
        raise ValueError(f"it gave {len(results)} results for {count} outputs")
    return results[:count]


def as_results(returned: Any) -> tuple[Value, ...]:
    """What a kernel returned as a tuple, with NumPy's scalars as the 0-d arrays that they stand for."""
    items = returned if type(returned) is tuple else (returned,)
    return tuple(map(_as_value, items))


def _as_value(item: Any) -> Value:
    if isinstance(item, str):
        return np.array(item, STRING)
    return np.asarray(item) if np.isscalar(item) else item


def failed_node(node: NodeLike, inputs: Sequence[Value], cause: BaseException) -> RunError:
    types = tuple("none" if value is None else str(type_of(value)) for value in inputs[: len(node.inputs)])
    shown = ", ".join(types[:6]) + (", ..." if len(types) > 6 else "") or "no inputs"
    reason = f"not enough memory. {cause}" if isinstance(cause, MemoryError) else cause
    message = f"{node} failed on {shown}: {sentence(reason)}"
    return RunError(message, node=node.name, operator=node.op_type, input_types=types)
