"""Steps on a GPU: the NumPy kernels, which hand CuPy arrays on to CuPy through NumPy's dispatch protocols."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxloom.executable.plan import Plan, Step
from onnxloom.graph.model import Graph, Model, Node
from onnxloom.opset.schemas import schema_of
from onnxloom.runtime.planner import Planner
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.devices import Function
from onnxloom.values import Tensor, Value, is_float

# Inputs that kernels read as Python numbers, besides those that can only be int64.
_SETTINGS = frozenset(("starts", "ends", "axes", "steps", "axis", "roi", "scales", "ratio", "training_mode", "cond"))


class Cuda:
    def __init__(self, index: int) -> None:
        try:
            import cupy
        except ImportError:
            raise TrainingError(
                "device='cuda' needs a GPU and CuPy, and CuPy is not installed: pip install 'onnxloom[cuda]'. "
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

    def step(self, node: Node) -> Step:
        call = super().step(node)
        if call.nested:
            return call
        moves = [self.get if _is_setting(node, at) else self.put for at in range(len(node.inputs))]

        def run(*values: Value) -> Any:
            if all(isinstance(value, np.ndarray | list | None) for value in values):
                return call.kernel(*values)
            pairs = zip(moves, values, strict=True)
            return call.kernel(*(move(value) if hasattr(value, "dtype") else value for move, value in pairs))

        return call._replace(kernel=run)


def _is_setting(node: Node, position: int) -> bool:
    schema = schema_of(node)
    if schema is None or schema.standard is None:
        return False
    formal = schema.standard.inputs[min(position, len(schema.standard.inputs) - 1)]
    return formal.name in _SETTINGS or (formal.type_str == "tensor(int64)" and formal.name != "indices")
