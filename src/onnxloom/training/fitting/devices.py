"""Where the steps run. The state of a fit stays on its device between calls."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from onnxloom.executable.arenas import arenas_kept_in
from onnxloom.executable.plan import Observer
from onnxloom.graph.model import Model
from onnxloom.graph.save import to_proto
from onnxloom.runtime.session import InferenceSession
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.step import scanned
from onnxloom.training.model.frozen import with_fed_matrices
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor, TensorType

# Takes a graph's inputs in order, and gives its outputs.
Function = Callable[[Sequence[Tensor]], list[Tensor]]
# A session with more constant elements is not kept past its fit.
_LARGEST_SHARED = 1 << 20
_MOST_SHARED = 16
_sessions: dict[tuple[bytes, str, int | None], InferenceSession] = {}


class Device(Protocol):
    def active(self) -> AbstractContextManager[Any]:
        """Everything else is called inside this."""

    def release(self) -> None:
        """Frees the working memory that it keeps from step to step."""

    def put(self, array: Tensor) -> Tensor: ...

    def get(self, array: Tensor) -> Tensor: ...

    def function(self, model: Model) -> Function: ...

    def steps(self, step: Model) -> Function:
        """The function of `scanned(step)`."""

    def step_in_place(self, step: Model) -> Function:
        """The function of `step`, which may write the new state into the arrays of the old one."""


class Cpu:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._arenas: list[Tensor] = []

    def active(self) -> AbstractContextManager[Any]:
        return arenas_kept_in(self._arenas)

    def release(self) -> None:
        self._arenas.clear()

    def put(self, array: Tensor) -> Tensor:
        return array

    def get(self, array: Tensor) -> Tensor:
        return array

    def function(self, model: Model) -> Function:
        names = model.graph.input_names
        model, frozen = with_fed_matrices(model)
        session = _session_for(model, self._settings.engine, self._settings.threads)
        return lambda values: session.run(None, dict(zip(names, values, strict=True), **frozen))

    def steps(self, step: Model) -> Function:
        return self.function(scanned(step))

    def step_in_place(self, step: Model) -> Function:
        return InPlaceStep(step, self._settings)


class InPlaceStep:
    def __init__(self, step: Model, settings: Settings) -> None:
        graph, self._inputs = step.graph, step.graph.input_names
        # A session whose inputs all declare a rank would first compile a program that donates nothing.
        *inputs, last = graph.inputs
        assert isinstance(last.type, TensorType)
        graph = replace(graph, inputs=(*inputs, replace(last, type=TensorType(last.type.dtype))))
        step, self._frozen = with_fed_matrices(replace(step, graph=graph))
        self.session = _session_for(step, settings.engine, settings.threads)
        donated = dict(zip(graph.output_names[:-1], self._inputs, strict=False))
        self._program = self.session._donating_program(graph.output_names, step.graph.input_names, donated)

    def __call__(self, values: Sequence[Tensor], observer: Observer | None = None) -> list[Tensor]:
        return self._program.run(dict(zip(self._inputs, values, strict=True), **self._frozen), observer)


class StepRun(NamedTuple):
    """A step that can be run again and again for a profile, and the session whose nodes it runs."""

    run: Callable[[Observer], object]
    session: InferenceSession


def _session_for(model: Model, engine: str, threads: int | None) -> InferenceSession:
    """Weights are inputs, so the fits of a search or a cross-validation run equal graphs, which compile once."""
    stored = (tensor for graph in model.graph.walk() for tensor in graph.initializers.values())
    if sum(math.prod(tensor.shape) for tensor in stored) > _LARGEST_SHARED:
        return InferenceSession(model, engine=engine, threads=threads)
    key = to_proto(model).SerializeToString(), engine, threads
    if (session := _sessions.get(key)) is None:
        if len(_sessions) >= _MOST_SHARED:
            _sessions.clear()
        session = _sessions[key] = InferenceSession(model, engine=engine, threads=threads)
    return session


def open_device(settings: Settings) -> Device:
    name = settings.device
    match = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", name) if isinstance(name, str) else None
    if match is None:
        raise TrainingError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r:.60}.")
    if name == "cpu":
        return Cpu(settings)
    from onnxloom.training.fitting.cuda import Cuda

    return Cuda(int(match[1] or 0))
