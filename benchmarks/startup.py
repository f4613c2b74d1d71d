"""From `import onnx` to a first answer, in new processes: `python -m benchmarks.startup`."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.workloads import BUILDERS, load

MODELS = ("logistic", "trees_depth6", "trees_deep", "neighbours", "minilm")
TURNS = 5
FIRST_ANSWER = """
import importlib, sys, time
import numpy as np, onnx

feeds = dict(np.load(sys.argv[3]))
start = time.perf_counter()
session_type = importlib.import_module(sys.argv[1]).InferenceSession
imported = time.perf_counter()
session = session_type(sys.argv[2])
loaded = time.perf_counter()
session.run(None, feeds)
print(loaded - imported, time.perf_counter() - start)
"""


def first_answer(package: str, folder: Path) -> list[float]:
    """The seconds to load the model, and to import, load and answer one row."""
    command = [sys.executable, "-c", FIRST_ANSWER, package, folder / "model.onnx", folder / "feeds.npz"]
    environment = os.environ | {"ONNXLOOM_CACHE_DIR": str(folder / "cache")}
    return [*map(float, subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout.split())]


def main() -> None:
    print("| Model | First answer, empty cache | Warm cache | onnxruntime | Load alone | onnxruntime |")
    print("|---|" + "--:|" * 5)
    for name in MODELS:
        model, feeds, _ = load(name)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            onnx.save(model, folder / "model.onnx")
            np.savez(folder / "feeds.npz", **{key: x[:1] for key, x in feeds.items()})
            _, cold = first_answer("onnxloom", folder)
            turns = [[*first_answer("onnxloom", folder), *first_answer("onnxruntime", folder)] for _ in range(TURNS)]
        loaded, warm, peer_loaded, peer = map(statistics.median, zip(*turns, strict=True))
        cells = " | ".join(f"{seconds:.2f} s" for seconds in (cold, warm, peer, loaded, peer_loaded))
        print(f"| {BUILDERS[name][0]} ({model.ByteSize() / 1e6:.1f} MB) | {cells} |", flush=True)


if __name__ == "__main__":
    main()
