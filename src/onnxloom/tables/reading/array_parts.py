"""Reads a .npz file that may be larger than memory, in parts that each have rows from all over it."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import IO

import numpy as np

from onnxloom.errors import FeedError, quoted
from onnxloom.values import Tensor

# Runs of rows are dealt to the parts in turn, so a file that is sorted by its target gives mixed ones.
_RUNS_A_PART = 512


def read_parts(archive: zipfile.ZipFile, keys: Mapping[str, str], n_parts: int) -> Iterator[dict[str, Tensor]]:
    """`keys` has the name of a member for each name in a part."""
    with ExitStack() as stack:
        arrays = {}
        for name, member in keys.items():
            copy = stack.enter_context(tempfile.TemporaryFile())
            with archive.open(member) as source:
                arrays[name] = _Unpacked(source, copy)
        if len({array.shape[:1] for array in arrays.values()}) > 1 or not all(a.shape for a in arrays.values()):
            shapes = ", ".join(f"{quoted(name)} has shape {list(array.shape)}" for name, array in arrays.items())
            raise FeedError(f"Each array needs one entry for each sample along its first axis: {shapes}.")
        count = next(iter(arrays.values())).shape[0]
        length = max(count // (n_parts * _RUNS_A_PART), 1)
        runs = [range(start, min(start + length, count)) for start in range(0, count, length)]
        for number in range(min(n_parts, len(runs))):
            yield {name: array.rows(runs[number::n_parts]) for name, array in arrays.items()}


class _Unpacked:
    """An array in a temporary file, since a member of an archive can be read only from its start."""

    def __init__(self, source: IO[bytes], copy: IO[bytes]) -> None:
        is_first_version = np.lib.format.read_magic(source) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        self.shape, self._is_by_column, self._dtype = read_header(source)
        if self._dtype.hasobject:
            raise ValueError("allow_pickle is off")
        shutil.copyfileobj(source, copy)
        if copy.tell() < math.prod(self.shape) * self._dtype.itemsize:
            raise ValueError("an array is cut short")
        self._file = copy

    def rows(self, runs: list[range]) -> Tensor:
        count, width = sum(map(len, runs)), math.prod(self.shape[1:])
        n_lines, cells = (width, 1) if self._is_by_column else (1, width)
        values = np.empty((n_lines, count * cells), self._dtype)
        for number, line in enumerate(values):
            done = 0
            for run in runs:
                piece = line[done : (done := done + len(run) * cells)]
                self._file.seek((number * self.shape[0] + run.start * cells) * self._dtype.itemsize)
                piece[:] = np.frombuffer(self._file.read(piece.nbytes), self._dtype)
        if self._is_by_column:
            return values.reshape(*self.shape[:0:-1], count).T
        return values.reshape(count, *self.shape[1:])
