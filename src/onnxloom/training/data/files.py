"""The samples of a data file: all at once if they are few, and else a part at a time, anew in each epoch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloom.errors import quoted
from onnxloom.tables.read import array_path, read_labelled
from onnxloom.training.data.batches import Batches
from onnxloom.training.data.mixing import MixedParts, Part
from onnxloom.training.data.samples import Samples
from onnxloom.training.data.tables import TableReader
from onnxloom.training.errors import TrainingError
from onnxloom.values import DType, Tensor, Value

_PART_BYTES = 128 << 20


@dataclass(frozen=True)
class DataColumns:
    """The names of the targets and of the sample weights. `reading` holds the keywords of `read_labelled`."""

    targets: Sequence[str]
    weight: str | None
    reading: Mapping[str, Any]

    def read(self, reader: TableReader, path: str, *, mixes: bool = False) -> tuple[Samples, Samples | Batches]:
        """The first part, and all. This reads the file to its end, so that a bad cell is found before any training.

        With `mixes`, each part has rows from all over the file, which may be sorted by its target.
        """
        names = list(dict.fromkeys(self.targets))
        if self.weight in names:
            raise TrainingError(f"{quoted(self.weight)} cannot be both the target and the weight of each sample.")
        names += [self.weight] if self.weight else []

        def parts(**options: Any) -> Iterator[Part]:
            return read_labelled(reader.inputs, path, names, part_bytes=_PART_BYTES, **self.reading, **options)

        def samples(feeds: dict[str, Value], columns: list[Tensor]) -> Samples:
            *targets, weight = columns if self.weight else (*columns, None)
            y = np.column_stack(targets) if len(targets) > 1 else targets[0] if targets else None  # type: ignore[arg-type]
            return Samples(feeds, y, weight, reader.names)

        first = next(rest := parts(look_at=reader.look_at))
        dtypes: list[list[DType]] = [[column.dtype for column in columns] for _, columns in rest]
        if not dtypes:
            return samples(*first), samples(*first)
        # A column that is text or fractions in one part is so in all.
        common = [np.result_type(column.dtype, *others) for column, *others in zip(first[1], *dtypes, strict=True)]
        # The parts of a .npz file come mixed.
        mixed = MixedParts(parts(dtypes=common), 1 + len(dtypes)) if mixes and not array_path(path) else None

        def read(rng: np.random.Generator | None) -> Iterator[tuple[int, Samples]]:
            return enumerate(samples(*part) for part in mixed or parts(dtypes=common))

        return next(read(None))[1], Batches(read, is_ordered=True, are_steps=False)
