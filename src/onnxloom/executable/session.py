"""What every session does, whether it can compile or was shipped with its executable."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from onnxloom.errors import FeedError, OnnxLoomError, listed, quoted
from onnxloom.executable.cores import available_cores
from onnxloom.executable.signature import ModelMetadata, NodeArg, Signature
from onnxloom.executable.stopping import run_stoppable
from onnxloom.values import Value

CPU_PROVIDER = "CPUExecutionProvider"
_MOST_PROGRAMS = 32


# The outputs that are asked for, and how the names fed differ from the model's plain inputs.
Request = tuple[tuple[str, ...], frozenset[str]]


class BaseSession:
    """A subclass makes a program for each request."""

    def _begin(self, signature: Signature) -> None:
        self._signature = signature
        self._output_names = tuple(arg.name for arg in signature.outputs)
        self._plain_inputs = frozenset(arg.name for arg in signature.inputs)
        self._main = self._new_program((self._output_names, frozenset()))
        self._programs: dict[Request, Any] = {}

    def _new_program(self, request: Request) -> Any:
        raise NotImplementedError

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Value], run_options: Any = None
    ) -> list[Value]:
        """The values named; None gives the model's outputs."""
        if run_options is not None and hasattr(run_options, "terminate"):
            return run_stoppable(self._program_for(output_names, input_feed).run, input_feed, run_options)
        if output_names is None and type(input_feed) is dict and input_feed.keys() == self._plain_inputs:
            return self._main.run(input_feed)
        return self._program_for(output_names, input_feed).run(input_feed)

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy([*self._signature.inputs])

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy([*self._signature.outputs])

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy([*self._signature.overridable])

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._signature.metadata)

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def _program_for(self, output_names: Sequence[str] | None, feeds: Mapping[str, Value]) -> Any:
        if type(feeds) is not dict:
            check_mapping(feeds)
        request = checked_names(output_names) or self._output_names, self._plain_inputs.symmetric_difference(feeds)
        if (program := self._programs.get(request)) is None:
            check_input_names(self._signature, request[1])
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs = {}
            is_main = request[0] == self._output_names and request[1] <= self._plain_inputs
            program = self._programs[request] = self._main if is_main else self._new_program(request)
        return program


def thread_count(threads: int | None) -> int:
    if threads is not None and not (hasattr(threads, "__index__") and threads >= 1):
        raise OnnxLoomError(f"threads must be a positive integer or None, not {threads!r}.")
    return int(threads or available_cores())


def check_mapping(feeds: object) -> None:
    if not isinstance(feeds, Mapping):
        raise FeedError(f"Feeds are a dict from input names to values, not a {type(feeds).__name__}.")


def check_input_names(signature: Signature, names: frozenset[str]) -> None:
    if unknown := names.difference(signature.input_names):
        inputs = listed(arg.name for arg in signature.inputs) or "none"
        raise FeedError(f"The model has no input {listed(sorted(unknown, key=str))}. Its inputs are {inputs}.")


def checked_names(names: Sequence[str] | None) -> tuple[str, ...]:
    if isinstance(names, str):
        raise FeedError(f"The outputs are a list of names: write [{quoted(names)}].")
    try:
        outputs = () if names is None else tuple(names)
        hash(outputs)
    except TypeError:
        raise FeedError(f"The outputs are a list of names or None, not {quoted(names)}.") from None
    return outputs
