"""Deals the rows of a table that is too large for memory into parts that each have rows from all over it."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor, Value

# The feeds, and the columns of the targets.
Part: TypeAlias = tuple[dict[str, Value], list[Tensor]]


class MixedParts:
    """They wait in a temporary file with no name, which only this object reads. `count` is that of `parts`."""

    def __init__(self, parts: Iterable[Part], count: int) -> None:
        # Where the pieces of each part start. Rows of other shapes cannot be joined, so they go into other parts.
        self._starts: dict[tuple[object, ...], list[int]] = {}
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            # What a full disk left in the buffer would fail again.
            weakref.finalize(self, self._file.raw.close)
            self._deal(parts, count)
        except OSError as error:
            raise TrainingError(
                f"Cannot mix the table's rows in the temporary folder: {error.strerror}. TMPDIR chooses another."
            ) from None

    def _deal(self, parts: Iterable[Part], count: int) -> None:
        # A fixed seed, so that a resumed fit gets the same parts.
        rng, dealt = np.random.default_rng(0), 0
        for feeds, targets in parts:
            shapes = [getattr(values, "shape", ())[1:] for values in feeds.values()]
            # The deal goes on where it stopped, or the first parts would get every row that is left over.
            places = (dealt + rng.permutation(len(next(iter(feeds.values()))))) % count
            dealt += len(places)
            for place in np.unique(places).tolist():
                rows = np.flatnonzero(places == place)
                self._starts.setdefault((place, *shapes), []).append(self._file.tell())
                piece = {name: _taken(values, rows) for name, values in feeds.items()}, [y[rows] for y in targets]
                pickle.dump(piece, self._file)
        self._file.flush()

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
