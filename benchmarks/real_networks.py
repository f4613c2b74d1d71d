"""Real networks beside onnxruntime, on one thread and on two: `python -m benchmarks.real_networks [TITLE ...]`."""

import re
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

import onnxloom
from benchmarks.inference import peer_session, rounds_of
from benchmarks.networks import RANDOM, normal
from benchmarks.zoo import path_of
from onnxloom.inspection.bench import median_ratio

Feeds = dict[str, np.ndarray]
SHRUNKEN = re.compile(r"_(int8|fp16|q4|qdq|qoperator)$")


def sentence(variety: int) -> Feeds:
    tokens = RANDOM.integers(1000, 20_000, (1, 125 + variety))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}


def decoding(new: int, past: int) -> Feeds:
    cache = {f"past_key_values.{n}.{kind}": normal(1, 1, 3, past, 64) for n in range(30) for kind in ("key", "value")}
    tokens, mask = RANDOM.integers(1000, 20_000, (1, new)), np.ones((1, past + new), np.int64)
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": past + np.arange(new)[None], **cache}


def image(name: str, height: int, width: int, _: int) -> Feeds:
    return {name: RANDOM.uniform(-1, 1, (1, 3, height, width)).astype(np.float32)}


def sound(_: int) -> Feeds:
    return {"input": normal(0.3, 1, 576), "state": normal(0, 2, 1, 128), "sr": np.array(16_000)}


def phonemes(_: int) -> Feeds:
    """With no noise, so that two runtimes can agree."""
    return {"input": RANDOM.integers(3, 60, (1, 80)), "input_lengths": np.array([80]), "scales": np.float32([0, 1, 0])}


FORMS = {"": "", "_int8": ", int8", "_fp16": ", float16", "_q4": ", 4-bit"}
photo = partial(image, "pixel_values", 224, 224)
NETWORKS: dict[str, tuple[str, Callable[[int], Feeds]]] = {
    **{f"MiniLM{text}": (f"minilm{form}", sentence) for form, text in FORMS.items()},
    **{f"SmolLM2-135M{text}, a prompt": (f"smollm{form}", lambda _: decoding(64, 0)) for form, text in FORMS.items()},
    **{
        f"SmolLM2-135M{text}, a token": (f"smollm{form}", lambda n: decoding(1, 64 + n)) for form, text in FORMS.items()
    },
    "ResNet-50": ("resnet50", photo),
    "ResNet-50, int8 as QDQ": ("resnet50_qdq", photo),
    "ResNet-50, int8 as operators": ("resnet50_qoperator", photo),
    "OCR detector, 480 x 640": ("ocr_detect", partial(image, "x", 480, 640)),
    "OCR direction": ("ocr_direction", partial(image, "x", 48, 192)),
    "Silero VAD": ("silero_vad", sound),
    "Piper voice, 80 phonemes": ("piper", phonemes),
}


def serve_next(session: Any, requests: Iterator[Feeds]) -> None:
    session.run(None, next(requests))


def measure(name: str, requests: Sequence[Feeds], threads: int) -> list[list[float]]:
    sessions = onnxloom.InferenceSession(path_of(name), threads=threads), peer_session(path_of(name), threads)
    # A shrunken network is judged by its original, since onnxruntime's sums of bytes saturate on AVX2.
    truth = peer_session(path_of(SHRUNKEN.sub("", name))).run(None, requests[0])[0]
    ours, theirs = (np.linalg.norm(session.run(None, requests[0])[0] - truth) for session in sessions)
    assert ours <= 1.5 * theirs + 2e-3 * np.linalg.norm(truth)
    return rounds_of([partial(serve_next, session, cycle(requests)) for session in sessions])


def main(titles: Sequence[str] = ()) -> None:
    print("| Network | onnxloom, ms | onnxruntime, ms | Speed | On two threads |\n|---|" + "--:|" * 4)
    for title in titles or NETWORKS:
        name, make = NETWORKS[title]
        requests = [*map(make, range(7))]
        one, two = (measure(name, requests, threads) for threads in (1, 2))
        times = " | ".join(f"{statistics.median(own) * 1e3:.3g}" for own in one)
        print(
            f"| {title} | {times} | **{median_ratio(*one[::-1]):.2f}x** | {median_ratio(*two[::-1]):.2f}x |", flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1:])
