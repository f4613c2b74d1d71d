"""Runs one task on one runtime, in a process of its own: worker.py TASK RUNTIME SECONDS RESULT_FILE"""

import gc
import pickle
import statistics
import sys
import time
from pathlib import Path

from tasks import TASKS

import onnxloom


def main(name: str, runtime: str, seconds: str, result_file: str) -> None:
    if runtime == "onnxloom":
        onnxloom.replace_onnxruntime()
    job = TASKS[name][0]()
    first, times = job(), []
    while len(times) < 3 or sum(times) < float(seconds):
        start = time.perf_counter()
        last = job()
        times.append(time.perf_counter() - start)
    sessions = [kind for kind in map(type, gc.get_objects()) if hasattr(kind, "__mro__") and _is_session(kind)]
    assert {issubclass(kind, onnxloom.InferenceSession) for kind in sessions} == {runtime == "onnxloom"}, sessions
    Path(result_file).write_bytes(pickle.dumps(([first, last], statistics.median(times))))


def _is_session(kind: type) -> bool:
    return any(base.__name__ == "InferenceSession" for base in kind.__mro__)


if __name__ == "__main__":
    main(*sys.argv[1:])
