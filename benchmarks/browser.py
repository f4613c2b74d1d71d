"""npm packages beside onnxruntime-web, in Chromium on one thread: `python -m benchmarks.browser`. It needs npm."""

import json
import shutil
import statistics
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx

from benchmarks.real_networks import NETWORKS
from benchmarks.workloads import BUILDERS, load
from benchmarks.zoo import path_of
from tests.support.browser import Browser
from tests.support.web import installed_package, served

FOREST, FOREST_ROWS = "trees_depth6", 2000
REAL = ("MiniLM", "Silero VAD")
TURNS = 3
# The module to import, and the arguments of `create`.
OURS = "./node_modules/shipped/index.js", []
PEER = "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs", ["model.onnx", {"logSeverityLevel": 3}]
MEASURE = """async (module, args) => {
    const request = await (await fetch("request.json")).json();
    performance.clearResourceTimings();
    const start = performance.now();
    const runtime = await import(module);
    if (runtime.env) runtime.env.wasm.numThreads = 1;
    const session = await runtime.InferenceSession.create(...args);
    const feeds = Object.fromEntries(request.map(([name, ...tensor]) => [name, new runtime.Tensor(...tensor)]));
    await session.run(feeds);
    const first = performance.now() - start;
    const perCall = async (least) => {
        const from = performance.now();
        let calls = 0;
        for (; performance.now() - from < least; calls++) await session.run(feeds);
        return (performance.now() - from) / calls;
    };
    await perCall(1500);
    const steady = await perCall(1000);
    const bytes = performance.getEntriesByType("resource").reduce((sum, file) => sum + file.decodedBodySize, 0);
    return [bytes / 1e6, first, steady];
}"""


def measured(url: str, side: tuple[str, list[object]]) -> list[float]:
    """In a new browser, whose caches are empty."""
    with tempfile.TemporaryDirectory() as profile, closing(Browser(Path(profile))) as browser:
        browser.visit(f"{url}/index.html")
        return list(browser.value(f"({MEASURE})(...{json.dumps(side)})"))


def row(title: str, folder: Path, feeds: dict[str, np.ndarray]) -> None:
    """`folder` holds the model."""
    package = installed_package(folder / "model.onnx", folder)
    request = [(name, x.dtype.name, x.ravel().tolist(), x.shape) for name, x in feeds.items()]
    (folder / "request.json").write_text(json.dumps(request))
    with served(folder) as url:
        turns = [[measured(url, side) for side in (OURS, PEER)] for _ in range(TURNS)]
    shutil.rmtree(package)
    ours, peer = ([*map(statistics.median, zip(*own, strict=True))] for own in zip(*turns, strict=True))
    cells = f"{ours[0]:.1f} MB | {peer[0]:.1f} MB | {ours[1]:,.0f} ms | {peer[1]:,.0f} ms | {peer[2] / ours[2]:.2f}x"
    print(f"| {title} | {cells} |", flush=True)


def main() -> None:
    print("| Model | Download | onnxruntime-web | First answer | onnxruntime-web | Steady speed |")
    print("|---|" + "--:|" * 5)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run(["npm", "install", "--silent", "--prefix", folder, "onnxruntime-web"], check=True)
        (folder / "index.html").write_text("<!doctype html>")
        model, feeds, _ = load(FOREST)
        onnx.save(model, folder / "model.onnx")
        row(f"{BUILDERS[FOREST][0]}, {FOREST_ROWS:,} rows", folder, {key: x[:FOREST_ROWS] for key, x in feeds.items()})
        for title in REAL:
            shutil.copy(path_of(NETWORKS[title][0]), folder / "model.onnx")
            row(title, folder, NETWORKS[title][1](0))


if __name__ == "__main__":
    main()
