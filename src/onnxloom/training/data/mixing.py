"""Deals the rows of a table that is too large for memory into parts that each have rows from all over it."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from onnxloom.values import Tensor, Value

# The feeds, and the columns of the targets.
Part: TypeAlias = tuple[dict[str, Value], list[Tensor]]


class MixedParts:
    """They wait in a temporary file with no name, which only this object reads. `count` is that of `parts`."""

    def __init__(self, parts: Iterable[Part], count: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Where the pieces of each part start. Rows of other shapes cannot be joined, so they go into other parts.
        self._starts: dict[tuple[object, ...], list[int]] = {}
        # A fixed seed, so that a resumed fit gets the same parts.
        rng = np.random.default_rng(0)
        for feeds, targets in parts:
            shapes = [getattr(values, "shape", ())[1:] for values in feeds.values()]
            places = rng.permutation(len(next(iter(feeds.values())))) % count
            for place in np.unique(places).tolist():
                rows = np.flatnonzero(places == place)
                self._starts.setdefault((place, *shapes), []).append(self._file.tell())
                piece = {name: _taken(values, rows) for name, values in feeds.items()}, [y[rows] for y in targets]
                pickle.dump(piece, self._file)

    def __iter__(self) -> Iterator[Part]:
        for starts in self._starts.values():
            feeds, targets = zip(*map(self._piece_at, starts), strict=True)
            joined = {name: _joined([own[name] for own in feeds]) for name in feeds[0]}
            yield joined, [np.concatenate(pieces) for pieces in zip(*targets, strict=True)]

    def _piece_at(self, start: int) -> Part:
        self._file.seek(start)
        return pickle.load(self._file)


def _taken(values: Any, rows: Tensor) -> Value:
    return [values[row] for row in rows] if isinstance(values, list) else values[rows]


def _joined(pieces: list[Any]) -> Value:
    return [row for piece in pieces for row in piece] if isinstance(pieces[0], list) else np.concatenate(pieces)
