"""Steps on a GPU: the NumPy kernels, which hand CuPy arrays on to CuPy through NumPy's dispatch protocols."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from onnxloom.executable.plan import Observer, Plan, Step, as_results
from onnxloom.graph.model import ML, PRIVATE, Graph, Model, Node
from onnxloom.kernels.bodies import Runnable
from onnxloom.kernels.registry import Kernel
from onnxloom.opset.functions import schema_body
from onnxloom.opset.schemas import attribute_value, schema_of
from onnxloom.runtime.planner import Planner
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.devices import Function
from onnxloom.values import Tensor, Value, ValueType, is_float, type_of

# Inputs that kernels read as Python numbers, besides those that can only be int64.
_SETTINGS = frozenset(("starts", "ends", "axes", "steps", "axis", "roi", "scales", "ratio", "training_mode", "cond"))
# Their kernels keep tables on the host, or need what CuPy lacks. So do those of ai.onnx.ml.
_ON_HOST = frozenset(("CDist", "DynamicQuantizeLinear", "GridSample", "Inverse", "LogCumSumExp"))


class Cuda:
    def __init__(self, index: int) -> None:
        try:
            import cupy
        except ImportError as error:
            problem = "is not installed" if error.name == "cupy" else f"does not load ({str(error).strip()})"
            raise TrainingError(
                f"device='cuda' needs a GPU and CuPy, and CuPy {problem}. Install the one for your version of CUDA, "
                "and no other: pip install 'onnxloom[cuda12]' or pip install 'onnxloom[cuda13]'. "
                "Use device='cpu' to train without a GPU."
            ) from None
        try:
            count, cause = cupy.cuda.runtime.getDeviceCount(), ""
        except RuntimeError as error:
            count, cause = 0, f" ({error})"
        if index >= count:
            raise TrainingError(f"There is no GPU 'cuda:{index}': CUDA finds {count}{cause}. Use device='cpu'.")
        self._cupy, self._index = cupy, index

    def active(self) -> AbstractContextManager[Any]:
        return self._cupy.cuda.Device(self._index)

    def release(self) -> None:
        """CuPy's pool keeps it, for all of the process."""

    def put(self, array: Tensor) -> Tensor:
        if array.dtype.hasobject:
            raise TrainingError("Text reaches the trained part of the model, and a GPU cannot hold it.")
        return self._cupy.asarray(array)

    def get(self, array: Tensor) -> Tensor:
        return self._cupy.asnumpy(array)

    def function(self, model: Model) -> Function:
        return _DevicePlanner({}, self.put, self.get).plan(model.graph).run

    def steps(self, step: Model) -> Function:
        run, n_states = self.function(step), len(step.graph.outputs) - 1

        def run_all(values: Sequence[Tensor]) -> list[Tensor]:
            state, scanned, losses = list(values[:n_states]), [self.put(v) for v in values[n_states:]], []
            for number in range(len(scanned[0])):
                *state, loss = run([*state, *(stack[number, ...] for stack in scanned)])
                losses.append(loss)
            return [*state, np.stack(losses)]

        return run_all

    def step_in_place(self, step: Model) -> Function:
        return self.function(step)


@dataclass(frozen=True)
class _DevicePlanner(Planner):
    """Sizes and axes stay on the host. A node that reads any value on the device gets all its data there."""

    put: Callable[[Tensor], Tensor]
    get: Callable[[Tensor], Tensor]

    def plan(self, graph: Graph, steps: Iterable[Step] | None = None) -> Plan:
        settings = {n.inputs[at] for n in graph.nodes for at in range(len(n.inputs)) if _is_setting(n, at)}
        floats = (name for name, tensor in graph.initializers.items() if is_float(tensor.dtype))
        moved = {name: self.put(graph.constant(name)) for name in floats if name not in settings}
        return super().plan(replace(graph, initializers={**graph.initializers, **moved}), steps)

    def plan_body(self, node: Node, attribute: str) -> Runnable:
        plan = super().plan_body(node, attribute)
        # A body may give a host array at one turn and a device array at the next, and they are stacked together.
        if not node.is_op("Loop", "Scan"):
            return plan
        n_inputs = len(node.attributes[attribute].value.inputs)
        first = n_inputs - (1 if node.is_op("Loop") else attribute_value(node, "num_scan_inputs"))
        return _Stacked(plan, plan.input_names, first, self.put)

    def step(self, node: Node) -> Step:
        call = super().step(node)
        if call.nested:
            return call._replace(kernel=partial(self._loop, node, call.kernel)) if node.is_op("Loop") else call
        if _needs_host(node):
            return call._replace(kernel=partial(self._on_host, call.kernel))
        kernel = call.kernel if self.function_for(node) else self._function_body(node)
        moves = [self.get if _is_setting(node, at) else self.put for at in range(len(node.inputs))]
        combines = _scatter_reduction(node) != "none"

        def run(*values: Value) -> Any:
            if not any(map(_is_on_device, values)):
                return call.kernel(*values)
            # CuPy's scatters combine only some types of integers.
            if combines and isinstance(dtype := getattr(values[0], "dtype", None), np.dtype) and not is_float(dtype):
                return self._on_host(call.kernel, *values)[0]
            return kernel(*(_moved(move, value) for move, value in zip(moves, values, strict=True)))

        return call._replace(kernel=run)

    def _function_body(self, node: Node) -> Kernel:
        """The body has constants and sizes of its own, so it is planned for the device too."""

        @cache
        def plan(*types: ValueType | None) -> Plan:
            body = schema_body(node, types)
            if body is None:
                raise ValueError("the operator is not defined for these inputs and attributes")
            return self.plan(body)

        return lambda *values: tuple(plan(*(v if v is None else type_of(v) for v in values)).run(values))

    def _on_host(self, kernel: Kernel, *values: Value) -> tuple[Value, ...]:
        """Its results go back to the device when a node there reads them."""
        return as_results(kernel(*(_moved(self.get, value) for value in values)))

    def _loop(self, node: Node, kernel: Kernel, *values: Value) -> Any:
        """A loop of no turns infers the shapes of its results, and inference reads values."""
        is_idle = any(limit is not None and int(limit.reshape(())) <= 0 for limit in values[: len(node.inputs)][:2])
        return self._on_host(kernel, *values) if is_idle else kernel(*values)


@dataclass
class _Stacked:
    """A loop's body, whose outputs from `first` on are all on the device."""

    plan: Runnable
    input_names: tuple[str, ...]
    first: int
    put: Callable[[Tensor], Tensor]

    def run(self, inputs: Sequence[Value], observer: Observer | None = None) -> list[Value]:
        results = self.plan.run(inputs, observer)
        return [*results[: self.first], *map(self.put, results[self.first :])]


def _is_on_device(value: Value) -> bool:
    if isinstance(value, list):
        return any(map(_is_on_device, value))
    return hasattr(value, "dtype") and not isinstance(value, np.ndarray)


def _moved(move: Callable[[Tensor], Tensor], value: Value) -> Value:
    if isinstance(value, list):
        return [_moved(move, item) for item in value]
    return move(value) if hasattr(value, "dtype") else value


def _needs_host(node: Node) -> bool:
    has_own_kernel = node.domain in (ML, PRIVATE) and not node.is_op("AdamUpdate", domain=PRIVATE)
    return _scatter_reduction(node) == "mul" or has_own_kernel or node.op_type in _ON_HOST


def _scatter_reduction(node: Node) -> str:
    return attribute_value(node, "reduction", "none") if node.is_op("ScatterElements", "ScatterND") else "none"


def _is_setting(node: Node, position: int) -> bool:
    schema = schema_of(node)
    if schema is None or schema.standard is None:
        return False
    formal = schema.standard.inputs[min(position, len(schema.standard.inputs) - 1)]
    return formal.name in _SETTINGS or (formal.type_str == "tensor(int64)" and formal.name != "indices")
