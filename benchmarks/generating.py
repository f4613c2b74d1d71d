"""`generate` beside onnxruntime-genai, on the 4-bit SmolLM2 of its builder: `python -m benchmarks.generating`."""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.processes import in_new_process

Writer = Callable[[np.ndarray], Iterator[int]]
LENGTHS, NEW_TOKENS, ROUNDS = (64, 512, 2000), 24, 5
TEXT = "On day {} the ship passed another island, and the cook counted the lemons that were left. "


def onnxloom_writer(path: Path, threads: int) -> Writer:
    import onnxloom

    session = onnxloom.InferenceSession(path, threads=threads)
    return partial(onnxloom.generate, session, max_new_tokens=NEW_TOKENS, stop=())


def peer_writer(path: Path, threads: int) -> Writer:
    import onnxruntime_genai as genai

    config = genai.Config(str(path.parent))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def write(prompt: np.ndarray) -> Iterator[int]:
        settings, length = genai.GeneratorParams(model), len(prompt) + NEW_TOKENS
        settings.set_search_options(min_length=length, max_length=length + 1, do_sample=False)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt.astype(np.int32))
        for _ in range(NEW_TOKENS):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return write


def timed(write: Writer, prompt: np.ndarray) -> tuple[float, float]:
    """The seconds to the first token, and to each later one."""
    # The other contender's threads may still be spinning.
    time.sleep(0.2)
    first, *later = np.diff([time.perf_counter(), *(time.perf_counter() for _ in write(prompt))])
    return first, statistics.median(later)


def tokens_of(make: Callable[[Path, int], Writer], path: Path, prompt: np.ndarray) -> list[int]:
    return list(make(path, 1)(prompt))


def main() -> None:
    from tokenizers import Tokenizer

    from benchmarks.zoo import path_of

    path, makers = path_of("smollm_builder"), (onnxloom_writer, peer_writer)
    tokenizer = Tokenizer.from_file(str(path.with_name("tokenizer.json")))
    text = np.array(tokenizer.encode("".join(map(TEXT.format, range(150)))).ids)
    teams = [[make(path, threads) for make in makers] for threads in (1, 2)]
    print("| Tokens in the prompt | The first token, ms | Speed | On two threads ", end="")
    print("| Each later one, ms | Speed | On two threads |\n|--:|" + "--:|" * 6)
    for length in LENGTHS:
        # Each round has a prompt of its own, so that no cache of prefixes helps.
        first, *prompts = (text[start : start + length] for start in range(ROUNDS + 1))
        assert len({next(write(first)) for team in teams for write in team}) == 1
        times = np.array([[[timed(write, prompt) for write in team] for prompt in prompts] for team in teams])
        milliseconds = np.median(times[0, :, 0], axis=0) * 1e3
        on_one, on_two = np.median(times[:, :, 1] / times[:, :, 0], axis=1)
        cells = map("{:,.1f} | **{:.2f}x** | {:.2f}x".format, milliseconds, on_one, on_two)
        print(f"| {length:,} | {' | '.join(cells)} |", flush=True)
    ours, theirs = (in_new_process(tokens_of, make, path, text[: LENGTHS[-1]]).megabytes for make in makers)
    print(f"\nAfter {LENGTHS[-1]:,} tokens a process has peaked at {ours:.0f} MB, against {theirs:.0f} MB.")


if __name__ == "__main__":
    main()
