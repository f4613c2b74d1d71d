"""A step of Adam on real networks beside PyTorch: `python -m benchmarks.fine_tuning [TITLE ...]`.

Each side has a process of its own, and onnxloom's cache starts empty, so its peak memory includes compiling.
"""

import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import in_new_process

Feeds = dict[str, np.ndarray]
Step = Callable[[Feeds, np.ndarray], float]
MINILM, RESNET, LORA = "MiniLM, 16 texts", "ResNet-18, 8 images of 160 x 160", "LoRA on SmolLM2-135M, 2 texts"
STEPS, WARM_UP, RATE, RANK, CLASSES, IGNORED = 10, 2, 1e-5, 8, 4, -100


def batches(title: str) -> Iterator[tuple[Feeds, np.ndarray]]:
    """Each batch of texts has another length, from 48 to 75 tokens."""
    rng = np.random.default_rng(0)
    for length in 48 + 3 * rng.permutation(STEPS):
        tokens = rng.integers(1000, 20_000, (2 if title == LORA else 16, length))
        text = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        if title == LORA:
            following = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
            yield text | {"position_ids": np.tile(np.arange(length), (2, 1))}, following
        elif title == MINILM:
            yield text, rng.integers(0, CLASSES, 16)
        else:
            yield {"pixel_values": rng.standard_normal((8, 3, 160, 160), np.float32)}, rng.integers(0, CLASSES, 8)


def network(title: str) -> Any:
    """In the mode for inference, as its export is: no dropout, and fixed statistics."""
    import peft
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if title == LORA:
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        decoder = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return peft.get_peft_model(decoder, peft.LoraConfig(r=RANK, target_modules="all-linear")).eval()
    if title == MINILM:
        name = "sentence-transformers/all-MiniLM-L6-v2"
        return transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=CLASSES).eval()
    sizes = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=CLASSES, **sizes)).eval()


def export(title: str, path: Path) -> None:
    import torch

    feeds, _ = next(batches(title))
    axes = {name: {0: "batch"} if title == RESNET else {0: "batch", 1: "length"} for name in feeds}
    inputs = {name: torch.from_numpy(array) for name, array in feeds.items()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network(title), (), path, kwargs=inputs, input_names=[*feeds], dynamic_axes=axes, dynamo=False
        )


def pytorch_step(title: str, _: Path, threads: int) -> Step:
    import torch

    torch.set_num_threads(threads)
    model = network(title)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], RATE, fused=True)

    def step(feeds: Feeds, labels: np.ndarray) -> float:
        optimizer.zero_grad()
        logits = model(**{name: torch.from_numpy(array) for name, array in feeds.items()}).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), torch.from_numpy(labels).flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def onnxloom_step(title: str, path: Path, threads: int) -> Step:
    from onnxloom.estimators import OnnxClassifier

    estimator = OnnxClassifier(path, learning_rate=RATE, threads=threads, lora_rank=RANK if title == LORA else None)
    classes = None if title == LORA else np.arange(CLASSES)
    return lambda feeds, labels: estimator.partial_fit(feeds, labels, classes=classes).loss_curve_[-1]


def train(make: Callable[[str, Path, int], Step], title: str, path: Path, threads: int) -> tuple[float, list[float]]:
    """The first loss, and the seconds of each step."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ONNXLOOM_CACHE_DIR"] = cache
        step, losses, moments = make(title, path, threads), [], [time.perf_counter()]
        for batch in batches(title):
            losses.append(step(*batch))
            moments.append(time.perf_counter())
    return losses[0], np.diff(moments).tolist()


def row(title: str, path: Path) -> str:
    cells = []
    for threads in (1, 2):
        sides = [in_new_process(train, make, title, path, threads) for make in (onnxloom_step, pytorch_step)]
        (our_loss, ours), (their_loss, theirs) = (side.result for side in sides)
        np.testing.assert_allclose(our_loss, their_loss, rtol=2e-3)
        speed = np.median(np.divide(theirs, ours)[WARM_UP:])
        if threads == 1:
            times = [f"{statistics.median(own[WARM_UP:]) * 1e3:,.0f}" for own in (ours, theirs)]
            cells = [*times, f"**{speed:.2f}x**", *(f"{side.megabytes:,.0f}" for side in sides), f"{ours[0]:.0f}"]
        else:
            cells.insert(3, f"{speed:.2f}x")
    return f"| {title} | {' | '.join(cells)} |"


def main(titles: Sequence[str] = ()) -> None:
    from benchmarks.zoo import path_of

    print("| Job | A step, ms | PyTorch | Speed | On two threads | Peak memory, MB | PyTorch | First step, s |")
    print("|---|" + "--:|" * 7)
    for title in titles or (MINILM, RESNET, LORA):
        with tempfile.TemporaryDirectory() as folder:
            path = path_of("smollm") if title == LORA else Path(folder, "model.onnx")
            if title != LORA:
                in_new_process(export, title, path)
            print(row(title, path), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
