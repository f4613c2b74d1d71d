"""`matmul_precision="high"` beside onnxruntime and OpenVINO: `python -m benchmarks.fast_products [TITLE ...]`."""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

import onnxloom
from benchmarks.inference import peer_session, rounds_of
from benchmarks.real_networks import NETWORKS, Feeds, serve_next
from benchmarks.zoo import path_of
from onnxloom.inspection.bench import median_ratio

TITLES = (
    "MiniLM",
    "MiniLM, float16",
    "MiniLM, 4-bit",
    "SmolLM2-135M, a prompt",
    "SmolLM2-135M, a token",
    "ResNet-50",
    "OCR detector, 480 x 640",
    "Piper voice, 80 phonemes",
)


class OpenVino:
    """At its default precision, which is bfloat16 where the processor has that."""

    def __init__(self, path: Path, threads: int) -> None:
        # With this package present, importing OpenVINO would send a report to its makers.
        sys.modules["openvino_telemetry"] = None
        import openvino

        # Pinning would outlast the call, and hold the other contenders to one core.
        settings = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        self._request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()

    def run(self, _: None, feeds: Feeds) -> tuple[np.ndarray, ...]:
        return self._request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


def measure(path: Path, requests: Sequence[Feeds], threads: int) -> list[tuple[float, float]]:
    """The speed and the error of onnxloom and of OpenVINO, against onnxruntime."""
    peer = peer_session(path, threads)
    sessions = onnxloom.InferenceSession(path, threads=threads, matmul_precision="high"), OpenVino(path, threads)
    truth = peer.run(None, requests[0])[0]
    errors = [np.linalg.norm(own.run(None, requests[0])[0] - truth) / np.linalg.norm(truth) for own in sessions]
    theirs, *times = rounds_of([partial(serve_next, session, cycle(requests)) for session in (peer, *sessions)])
    return [(median_ratio(theirs, own), error) for own, error in zip(times, errors, strict=True)]


def main(titles: Sequence[str] = ()) -> None:
    print("| Network | Speed | On two threads | Error | OpenVINO: speed | On two threads | Error |\n|---|" + "--:|" * 6)
    for title in titles or TITLES:
        name, make = NETWORKS[title]
        requests = [*map(make, range(7))]
        one, two = (measure(path_of(name), requests, threads) for threads in (1, 2))
        cells = [
            f"{bold}{speed:.2f}x{bold} | {on_two:.2f}x | {error:.0e}".replace("e-0", "e-")
            for bold, (speed, error), (on_two, _) in zip(("**", ""), one, two, strict=True)
        ]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
