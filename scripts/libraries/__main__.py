"""Runs libraries that use onnxruntime on it and on onnxloom, and compares their results: `make test-libraries`."""

import argparse
import pickle
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
from tasks import TASKS


def measured(name: str, runtime: str, seconds: float) -> tuple[object, float]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        command = [sys.executable, Path(__file__).with_name("worker.py"), name, runtime, str(seconds), result]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"on {runtime}:\n{done.stderr[-3000:]}")
        return pickle.loads(result.read_bytes())


def difference(got: object, want: object) -> float:
    """The largest between floats. Any other is infinite."""
    if isinstance(want, dict) and isinstance(got, dict):
        return difference(sorted(got.items()), sorted(want.items()))
    if isinstance(want, list | tuple) and isinstance(got, list | tuple):
        return float(np.max([0, *map(difference, got, want)])) if len(got) == len(want) else np.inf
    got, want = np.asarray(got), np.asarray(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return np.inf
    if want.dtype.kind == "f":
        return float(np.abs(got - want).max(initial=0))
    return 0 if np.array_equal(got, want) else np.inf


def passes(name: str, seconds: float) -> bool:
    _, package, atol = TASKS[name]
    try:
        (want, theirs), (got, ours) = (measured(name, runtime, seconds) for runtime in ("onnxruntime", "onnxloom"))
    except RuntimeError as error:
        print(f"{name} FAILED {error}", flush=True)
        return False
    agrees = (largest := difference(got, want)) <= atol
    times = f"{theirs * 1e3:9.1f} ms {ours * 1e3:9.1f} ms {theirs / ours:6.2f}x"
    verdict = "" if agrees else "  DIFFERS"
    print(f"{name:24} {package + ' ' + version(package):28} {largest:10.1e} {times}{verdict}", flush=True)
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; all by default")
    parser.add_argument("--seconds", type=float, default=3, help="how long each is timed on each runtime")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - TASKS.keys():
        parser.error(f"there is no task {', '.join(sorted(unknown))}")
    print(f"{'':24} {'onnxruntime ' + version('onnxruntime'):28} difference  onnxruntime     onnxloom   speed")
    verdicts = [passes(name, arguments.seconds) for name in arguments.tasks or TASKS]
    sys.exit(not all(verdicts))


main()
