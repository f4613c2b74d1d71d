"""Which nodes draw random numbers, and how far a session has come in each one's sequence."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnxloom.graph.model import Node

RANDOM_OPERATORS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
# An attribute that numbers a session's seeded nodes. Unlike a name, it survives the passes and the cache.
STREAM = "__stream"
# The published constants of SplitMix64: its step, and the shift and factor of each round.
HASH_STEP = 0x9E3779B97F4A7C15
HASH_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
HASH_LAST_SHIFT = 31

# The draws of the attempt that this thread is making, if it is making one.
_attempted: ContextVar[list[tuple[Stream, int]] | None] = ContextVar("attempted", default=None)


def may_draw(node: Node) -> bool:
    if node.is_op("Dropout"):
        # The third input puts it in training, as an attribute did before opset 7.
        return node.version < 7 or any(node.inputs[2:])
    return node.is_op(*RANDOM_OPERATORS)


def is_seeded(node: Node) -> bool:
    return "seed" in node.attributes or STREAM in node.attributes


class Stream:
    """One node's draws. Each has a generator of its own, so threads share only a counter, and need no lock."""

    def __init__(self, entropy: int | None, key: tuple[int, ...] = ()) -> None:
        self._entropy, self._key, self._draws = entropy, key, itertools.count()
        # Draws to make again, the next one last.
        self.undone: list[int] = []

    def next_draw(self) -> int:
        try:
            draw = self.undone.pop()
        except IndexError:
            draw = next(self._draws)
        if self._entropy is not None and (attempted := _attempted.get()) is not None:
            attempted.append((self, draw))
        return draw

    def generator(self, draw: int) -> np.random.Generator:
        key = (*self._key, draw) if draw else self._key
        return np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=key))

    def next_generator(self) -> np.random.Generator:
        return self.generator(self.next_draw())


@contextmanager
def attempt() -> Iterator[None]:
    """Undoes the draws inside it if it fails, so that a run which starts again on other code skips none."""
    outer, draws = _attempted.get(), list[tuple[Stream, int]]()
    token = _attempted.set(draws)
    try:
        yield
    except Exception:
        for stream, draw in reversed(draws):
            stream.undone.append(draw)
        raise
    finally:
        _attempted.reset(token)
    if outer is not None:
        outer += draws


class Streams:
    """Those of one session. `seed` is for the nodes that have none of their own."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed
        self._by_number: dict[int, Stream] = {}

    def of(self, node: Node) -> Stream:
        """A node may be planned many times: for other outputs, other shapes, or the other engine."""
        own, number = node.attributes.get("seed"), node.attributes.get(STREAM)
        if own is not None:
            stream = Stream(int(np.float64(own.value).view(np.uint64)))
        elif number is not None and self.seed is not None:
            stream = Stream(self.seed % 2**64, (number.value,))
        else:
            return Stream(None)
        return stream if number is None else self._by_number.setdefault(number.value, stream)
