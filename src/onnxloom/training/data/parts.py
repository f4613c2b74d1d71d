"""Samples in parts: all at once in memory, or batches that are read anew in each epoch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from onnxloom.tables.batches import count_rows
from onnxloom.training.data.rows import Rows

T = TypeVar("T")
U = TypeVar("U")
# Gives the parts, in an order that the generator draws if there is one and the source can be shuffled.
Read: TypeAlias = Callable[[np.random.Generator | None], Iterable[T]]


@dataclass(frozen=True)
class Parts(Generic[T]):
    """`sample` is in memory. It is everything, unless there is a `read`.

    `sizes` counts the parts by their number of samples. With `are_steps`, each part is one step's batch.
    """

    sample: list[T]
    sizes: Mapping[int, int] = field(default_factory=Counter)
    read: Read[T] | None = None
    are_steps: bool = False

    @property
    def count(self) -> int:
        return sum(size * times for size, times in self.sizes.items())

    def __iter__(self) -> Iterator[T]:
        return self.in_order(None)

    def in_order(self, rng: np.random.Generator | None) -> Iterator[T]:
        return iter(self.read(rng) if self.read else self.sample)

    def map(self, change: Callable[[T], U]) -> "Parts[U]":
        def read(rng: np.random.Generator | None) -> Iterator[U]:
            return map(change, self.in_order(rng))

        return Parts([*map(change, self.sample)], self.sizes, read if self.read else None, self.are_steps)


def grouped(parts: Iterable[T], rows_of: Callable[[T], Rows]) -> list[list[T]]:
    """Those whose samples have the same shapes go together. The group with the most samples comes first."""
    groups = defaultdict(list)
    for part in parts:
        groups[tuple(values.shape[1:] for values in rows_of(part).values())].append(part)
    return sorted(groups.values(), key=lambda group: -sum(count_rows(rows_of(part)) for part in group))


def joined_rows(parts: list[Rows]) -> Rows:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([rows[name] for rows in parts]) for name in parts[0]}
