"""How time and memory grow with threads, rows and nodes: `python -m benchmarks.scaling`."""

import os
import pickle
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from sklearn.neighbors import KNeighborsRegressor

import onnxloom
from benchmarks.inference import peer_session, rounds_of
from benchmarks.networks import normal, parsed
from benchmarks.tables import measured
from benchmarks.workloads import BUILDERS, data, exported, load
from onnxloom.inspection.bench import median_ratio

THREADED = ("trees_depth6", "trees_leafwise", "trees_deep", "svc", "neighbours")
NEIGHBOURS = """
import pickle, sys
import numpy as np, onnxloom

model, x = pickle.loads(open(sys.argv[1], "rb").read())
onnxloom.InferenceSession(model, threads=1).run(None, {"X": np.resize(x, (int(sys.argv[2]), x.shape[1]))})
"""


def threads() -> None:
    print("| Model | Two threads against one | Against onnxruntime on two |\n|---|--:|--:|")
    for name in THREADED:
        model, feeds, _ = load(name)
        sessions = [*(onnxloom.InferenceSession(model, threads=count) for count in (1, 2)), peer_session(model, 2)]
        np.testing.assert_equal(*(session.run(None, feeds) for session in sessions[:2]))
        one, two, peer = rounds_of([partial(session.run, None, feeds) for session in sessions])
        print(f"| {BUILDERS[name][0]} | {median_ratio(one, two):.2f}x | {median_ratio(peer, two):.1f}x |", flush=True)


def rows() -> None:
    print("| k-NN queries against 20,000 points | Run, s | Peak memory of a process, MB |\n|--:|--:|--:|")
    model, feeds, _ = exported(KNeighborsRegressor(), data().x, data().targets, data().unseen)
    session = onnxloom.InferenceSession(model, threads=1)
    session.run(None, feeds)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "neighbours.pickle")).write_bytes(pickle.dumps((model, feeds["X"])))
        for count in (10_000, 100_000):
            (times,) = rounds_of([partial(session.run, None, {"X": np.resize(feeds["X"], (count, 30))})])
            peak = measured("-c", NEIGHBOURS, path, count).megabytes
            print(f"| {count:,} | {statistics.median(times):.2f} | {peak:.0f} |")


def nodes() -> None:
    print("| Nodes in a chain | Load and first answer, s |\n|--:|--:|")
    for count in (2_000, 20_000):
        steps = "\n".join(f"v{i + 1} = {f'Tanh(v{i})' if i % 2 else f'Add(v{i}, c)'}" for i in range(count))
        model = parsed(f"chain (float[N, 8] v0) => (float[N, 8] v{count}) {{ {steps} }}", c=normal(1, 8))
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, ONNXLOOM_CACHE_DIR=cache):
            answered = _first_answer(model)
        print(f"| {count:,} | {answered:.2f} |")


def _first_answer(model: onnx.ModelProto) -> float:
    start = time.perf_counter()
    session = onnxloom.InferenceSession(model)
    session.run(None, {"v0": normal(1, 4, 8)})
    return time.perf_counter() - start


def main() -> None:
    for table in (threads, rows, nodes):
        table()
        print()


if __name__ == "__main__":
    main()
