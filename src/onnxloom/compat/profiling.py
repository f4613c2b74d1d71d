"""`enable_profiling`: a Chrome trace of every run, with the fields that readers of onnxruntime's look for."""

import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from onnxloom.executable.plan import Observer, Step
from onnxloom.executable.session import CPU_PROVIDER
from onnxloom.files import replacing
from onnxloom.values import Value

_MOST_EVENTS = 1_000_000


class Recording:
    def __init__(self, prefix: str) -> None:
        self.start_ns, self._origin, self.is_over = time.time_ns(), time.perf_counter_ns(), False
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start_ns // 1000 % 10**6:06}.json"
        self._events: list[tuple[Step | None, int, int, int]] = []

    def add(self, step: Step | None, start: int) -> None:
        """A step that ends now. None is a whole run."""
        if len(self._events) < _MOST_EVENTS:
            self._events.append((step, threading.get_native_id(), start, time.perf_counter_ns()))

    def finish(self) -> str:
        """Writes the file, and gives its path."""
        self.is_over, process = True, os.getpid()
        events = [
            {"ph": "X", "pid": process, "tid": thread, "ts": (start - self._origin) // 1000}
            | {"dur": (end - start) // 1000, **_named(step)}
            for step, thread, start, end in self._events
        ]
        self._events.clear()
        with replacing(self._path) as temporary:
            temporary.write_text(json.dumps(events))
        return self._path


def _named(step: Step | None) -> dict[str, Any]:
    if step is None:
        return {"cat": "Session", "name": "model_run", "args": {}}
    names = [node.name or next(filter(None, node.outputs), node.op_type) for node in step.nodes]
    operators = "+".join(dict.fromkeys(node.op_type for node in step.nodes))
    details = {"op_name": operators, "provider": CPU_PROVIDER, "kernel": step.label, "nodes": names}
    return {"cat": "Node", "name": f"{names[0]}_kernel_time", "args": details}


class RecordedProgram:
    def __init__(self, program: Any, recording: Recording) -> None:
        self._program, self._recording = program, recording

    def run(self, feeds: Mapping[str, Value], observer: Observer | None = None) -> list[Value]:
        if observer is not None or self._recording.is_over:
            return self._program.run(feeds, observer)
        start = time.perf_counter_ns()
        results = self._program.run(feeds, _Stopwatch(self._recording))
        self._recording.add(None, start)
        return results


class _Stopwatch:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._starts = recording, list[int]()

    def begin_step(self, step: Step, inputs: Sequence[Value]) -> None:
        self._starts.append(time.perf_counter_ns())

    def end_step(self, step: Step, outputs: Sequence[Value]) -> None:
        self._recording.add(step, self._starts.pop())

    def begin_body(self, attribute: str, input_names: Sequence[str], inputs: Sequence[Value]) -> None:
        pass

    def end_body(self) -> None:
        pass
