"""From the start of a new process to its first answer: `python -m benchmarks.startup`."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import onnxloom
from benchmarks.inference import rounds_of
from benchmarks.real_networks import NETWORKS
from benchmarks.workloads import BUILDERS, load
from benchmarks.zoo import path_of
from onnxloom.inspection.bench import median_ratio

CLASSICAL = ("logistic", "trees_depth6", "trees_deep", "neighbours", "mixed_columns")
REAL = ("MiniLM", "SmolLM2-135M, a token", "ResNet-50", "Silero VAD")
TURNS = 5
FIRST_ANSWER = """
import importlib, pickle, sys

with open("feeds.pickle", "rb") as file:
    importlib.import_module(sys.argv[1]).InferenceSession(*sys.argv[2:]).run(None, pickle.load(file))
with open("/proc/self/status") as lines:
    print(next(line.split()[1] for line in lines if line.startswith("VmHWM")))
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def first_answer(folder: Path, *arguments: str | Path) -> Cost:
    environment, start = os.environ | {"ONNXLOOM_CACHE_DIR": str(folder / "cache")}, time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", FIRST_ANSWER, *arguments], cwd=folder, env=environment)
    return Cost(time.perf_counter() - start, int(peak) / 1024)


def in_turns(folder: Path, *commands: tuple[str | Path, ...]) -> list[Cost]:
    turns = [[first_answer(folder, *command) for command in commands] for _ in range(TURNS)]
    return [Cost(*map(statistics.median, zip(*own, strict=True))) for own in zip(*turns, strict=True)]


def row(title: str, model: Path, feeds: dict[str, np.ndarray]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        ((folder := Path(temporary)) / "feeds.pickle").write_bytes(pickle.dumps(feeds))
        cold, (warm, peer) = (
            first_answer(folder, "onnxloom", model),
            in_turns(folder, ("onnxloom", model), ("onnxruntime", model)),
        )
    times = " | ".join(f"{cost.seconds:.2f} s" for cost in (cold, warm, peer))
    peaks = " | ".join(f"{cost.megabytes:,.0f} MB" for cost in (cold, warm, peer))
    print(f"| {title} ({model.stat().st_size / 1e6:.1f} MB) | {times} | {peaks} |", flush=True)


def shipped(folder: Path) -> None:
    """The wheel of a forest beside onnxruntime's start, and beside a session's steady speed."""
    model, feeds, _ = load("trees_depth6")
    onnx.save(model, path := folder / "model.onnx")
    (folder / "feeds.pickle").write_bytes(pickle.dumps({key: x[:1] for key, x in feeds.items()}))
    (wheel,) = onnxloom.compile(path, folder, name="forest", target="native")
    zipfile.ZipFile(wheel).extractall(folder)
    sys.path.insert(0, str(folder))
    sessions = __import__("forest").InferenceSession(threads=1), onnxloom.InferenceSession(path, threads=1)
    own, peer = in_turns(folder, ("forest",), ("onnxruntime", path))
    steady = median_ratio(*rounds_of([partial(session.run, None, feeds) for session in sessions])[::-1])
    print("| Wheel | First answer | onnxruntime | Steady speed against a session |\n|--:|--:|--:|--:|")
    print(f"| {wheel.stat().st_size / 1e6:.1f} MB | {own.seconds:.2f} s | {peer.seconds:.2f} s | {steady:.2f}x |")


def main() -> None:
    print("| Model | Empty cache | Warm cache | onnxruntime | Peak memory: empty | Warm | onnxruntime |")
    print("|---|" + "--:|" * 6)
    with tempfile.TemporaryDirectory() as temporary:
        for name in CLASSICAL:
            model, feeds, _ = load(name)
            onnx.save(model, path := Path(temporary, "model.onnx"))
            row(BUILDERS[name][0], path, {key: x[:1] for key, x in feeds.items()})
        for title in REAL:
            row(title, path_of(NETWORKS[title][0]), NETWORKS[title][1](0))
        print()
        shipped(Path(temporary))


if __name__ == "__main__":
    main()
