"""IOBinding: feeds and the places for results, set ahead of a run."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from onnxloom.compat.memory import check_device
from onnxloom.compat.values import OrtValue, checked_shape, plain_value, raw_dtype
from onnxloom.errors import FeedError, listed, quoted
from onnxloom.executable.stopping import run_stoppable
from onnxloom.values import Tensor, Value, type_of

if TYPE_CHECKING:
    from onnxloom.compat.methods import CompatibleSession


class _Donation(NamedTuple):
    """It holds as long as the same `objects` are bound to the same `names`."""

    names: list[str]
    objects: list[object]
    donated: dict[str, str]
    run: Any


class IOBinding:
    """Inputs are read where they lie, at each run. A result is copied to the memory that is bound to it, if any.

    If that is an input's memory too, it is updated in place.
    """

    def __init__(self, session: CompatibleSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        # The OrtValue that each output is written to, or None for a new one at each run.
        self._places: dict[str, Any] = {}
        self._results: dict[str, Any] = {}
        self._last: _Donation | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Value) -> None:
        if name not in (known := self._session._signature.input_names):
            raise FeedError(f"The model has no input {quoted(name)}. Its inputs are {listed(known)}.")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """The caller keeps the memory at `buffer_ptr` alive."""
        check_device(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_device(device_type)
        if buffer_ptr is None:
            self._places[name], self._results[name] = None, OrtValue(None)
        elif element_type is None or shape is None:
            raise FeedError(f"The output {quoted(name)} is bound to memory, so it needs an element type and a shape.")
        else:
            self.bind_ortvalue_output(name, self._session._wrapped(_array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._places[name] = self._results[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return [*self._results.values()]

    def copy_outputs_to_cpu(self) -> list[Value]:
        values = map(plain_value, self._results.values())
        return [value.copy() if isinstance(value, np.ndarray) else value for value in values]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._last = None

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._results.clear()
        self._last = None

    def synchronize_inputs(self) -> None:
        """There is no other device to wait for."""

    synchronize_outputs = synchronize_inputs

    def _run(self, session: CompatibleSession, run_options: Any) -> None:
        if not self._places:
            raise FeedError("No output is bound. Call bind_output for each that you want.")
        feeds = {name: plain_value(value) for name, value in self._inputs.items()}
        donated, run = self._in_place(session, feeds)
        if donated:
            results = run_stoppable(run, feeds, run_options) if hasattr(run_options, "terminate") else run(feeds)
        else:
            results = session.run([*self._places], feeds, run_options)
        for (name, place), result in zip(self._places.items(), results, strict=True):
            if place is None:
                self._results[name] = session._wrapped(result)
            elif name in donated:
                continue
            elif (room := type_of(plain_value(place))) != type_of(result):
                raise FeedError(f"The output {quoted(name)} is {type_of(result)}, and its memory is for {room}.")
            else:
                place.update_inplace(result)

    def _in_place(self, session: CompatibleSession, feeds: Mapping[str, Value]) -> tuple[dict[str, str], Any]:
        """The donated inputs, and how to run with them. Finding them takes as long as a small run, so it is rare."""
        names, objects = [*feeds, *self._places], [session, *feeds.values(), *map(plain_value, self._places.values())]
        last = self._last
        if last is None or last.names != names or not all(map(operator.is_, last.objects, objects)):
            donated = self._donated(feeds)
            run = session._donating_program([*self._places], feeds, donated).run if donated else None
            last = self._last = _Donation(names, objects, donated, run)
        return last.donated, last.run

    def _donated(self, feeds: Mapping[str, Value]) -> dict[str, str]:
        """For each output whose memory is exactly that of one input, and overlaps no other, the name of that input."""
        places = {name: plain_value(place) for name, place in self._places.items() if place is not None}
        if not places:
            return {}
        spans = sorted((byte_bounds(x), name) for name, x in feeds.items() if type(x) is np.ndarray and x.size)
        owners, reach = dict[tuple[int, int], str](), 0
        for number, ((start, stop), name) in enumerate(spans):
            if reach <= start and (number + 1 == len(spans) or stop <= spans[number + 1][0][0]):
                owners[start, stop] = name
            reach = max(reach, stop)
        donated = {}
        for output, place in places.items():
            owner = owners.pop(byte_bounds(place), None) if type(place) is np.ndarray else None
            if owner is not None and feeds[owner].flags.writeable and _layout(feeds[owner]) == _layout(place):
                donated[output] = owner
        return donated


def _layout(array: Tensor) -> tuple[object, ...]:
    return array.dtype, array.shape, array.strides


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Tensor:
    dtype = raw_dtype(element_type)
    sizes = checked_shape(shape, dtype)
    # An empty tensor, such as a decoder's first past, often has no address.
    if not (count := math.prod(sizes)):
        return np.empty(sizes, dtype)
    if not address:
        raise FeedError(f"A tensor of shape {list(sizes)} cannot lie at the address 0.")
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(sizes)
