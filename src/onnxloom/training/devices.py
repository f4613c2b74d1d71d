"""Where the steps run. The state of a fit stays on its device between calls."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from onnxloom.graph.model import Model
from onnxloom.graph.types import Tensor
from onnxloom.runtime.session import InferenceSession
from onnxloom.training.errors import TrainingError
from onnxloom.training.settings import Settings
from onnxloom.training.step import scanned

# Takes a graph's inputs in order, and gives its outputs.
Function = Callable[[Sequence[Tensor]], list[Tensor]]


class Device(Protocol):
    def active(self) -> AbstractContextManager[Any]:
        """Everything else is called inside this."""

    def put(self, array: Tensor) -> Tensor: ...

    def get(self, array: Tensor) -> Tensor: ...

    def function(self, model: Model) -> Function: ...

    def steps(self, step: Model) -> Function:
        """The function of `scanned(step)`."""


class Cpu:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def active(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def put(self, array: Tensor) -> Tensor:
        return array

    def get(self, array: Tensor) -> Tensor:
        return array

    def function(self, model: Model) -> Function:
        session = InferenceSession(model, engine=self._settings.engine, threads=self._settings.threads)
        return lambda values: session.run(None, dict(zip(model.graph.input_names, values, strict=True)))

    def steps(self, step: Model) -> Function:
        return self.function(scanned(step))


def open_device(settings: Settings) -> Device:
    name = settings.device
    match = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", name) if isinstance(name, str) else None
    if match is None:
        raise TrainingError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r:.60}.")
    if name == "cpu":
        return Cpu(settings)
    from onnxloom.training.cuda import Cuda

    return Cuda(int(match[1] or 0))
