"""Files as read-only arrays of bytes: mapped if they never change, and read piece by piece if they are the user's."""

import io
import mmap
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from onnxloom.errors import ModelError, quoted
from onnxloom.limits import MAX_MODEL_BYTES
from onnxloom.values import Tensor

# A map holds a file descriptor, which a smaller file is not worth. A process may have as few as 256.
SMALLEST_MAPPED, _MOST_MAPPED = 4 << 20, 64
# A piece that is read should stay in the processor's cache until it is used.
_READ_PIECE_BYTES, _MAPPED_PIECE_BYTES = 128 << 10, 8 << 20


class FileBytes:
    """A file that its owner may change, under which a map would crash. A slice of it is a copy, or else an error.

    It holds no file descriptor.
    """

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self.path, self.size, self.is_private = path.absolute(), status.st_size, is_private(status)
        self._version = _version(status)

    def __getitem__(self, span: slice) -> Tensor:
        start, stop, _ = span.indices(self.size)
        data = np.empty(stop - start, np.uint8)
        with self._opened() as file:
            file.seek(start)
            self._fill(data.data, file)
        return data

    def pieces(self) -> Iterator[memoryview]:
        """Each takes the place of the last."""
        buffer = memoryview(bytearray(min(self.size, _READ_PIECE_BYTES)))
        with self._opened() as file:
            file.seek(0)
            for start in range(0, self.size, _READ_PIECE_BYTES):
                self._fill(piece := buffer[: self.size - start], file)
                yield piece

    def mapped(self) -> Tensor:
        """For a brief look only."""
        with self._opened() as file:
            return map_file(file)

    def _fill(self, buffer: memoryview, file: io.BufferedReader) -> None:
        if file.readinto(buffer) < len(buffer):
            raise self._changed()

    @contextmanager
    def _opened(self) -> Iterator[io.BufferedReader]:
        try:
            with self.path.open("rb") as file:
                yield file
                if _version(os.fstat(file.fileno())) != self._version:
                    raise self._changed()
        except OSError as error:
            raise ModelError(f"Cannot read {quoted(self.path)}: {error.strerror}.") from None

    def _changed(self) -> ModelError:
        return ModelError(f"{quoted(self.path)} changed while it was being read. Load the model again.")


Bytes: TypeAlias = Tensor | FileBytes
# The bytes of the external file at a location.
ExternalFiles: TypeAlias = Callable[[str], Bytes]


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns


def is_private(status: os.stat_result) -> bool:
    return not status.st_mode & stat.S_IROTH


def map_file(file: BinaryIO) -> Tensor:
    size = os.fstat(file.fileno()).st_size
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"", np.uint8)


def drop_pages(array: Tensor) -> None:
    """If the array lies in a mapped file, all that was read of that leaves memory. It is read again when needed."""
    owner: object = array
    while (base := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = base
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def pieces_of(data: Bytes) -> Iterator[memoryview]:
    """Reading a file this way keeps little of it in memory."""
    if isinstance(data, FileBytes):
        yield from data.pieces()
        return
    for start in range(0, data.size, _MAPPED_PIECE_BYTES):
        yield data[start : start + _MAPPED_PIECE_BYTES].data
        drop_pages(data)


def model_file(path: Path) -> Bytes:
    """A small file, or a pipe, is read at once."""
    try:
        with path.open("rb") as file:
            if (status := os.fstat(file.fileno())).st_size > MAX_MODEL_BYTES:
                raise ModelError(f"{quoted(path)} is not an ONNX model: it is past the format's limit of 2 GiB.")
            return (
                FileBytes(path, status) if status.st_size >= SMALLEST_MAPPED else np.frombuffer(file.read(), np.uint8)
            )
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read the model {quoted(path)}: {getattr(error, 'strerror', error)}.") from None


def files_beside(model: Path | None, *, briefly: bool = False) -> ExternalFiles:
    """With `briefly` large files are mapped, for a caller that is soon done with them and may read little."""
    n_mapped = 0

    @cache
    def file(location: str) -> Bytes:
        nonlocal n_mapped
        found = external_file(model, location)
        if not briefly or found.size < SMALLEST_MAPPED or n_mapped == _MOST_MAPPED:
            return found
        n_mapped += 1
        return found.mapped()

    return file


def external_file(model: Path | None, location: str) -> FileBytes:
    """Only from inside the folder of the file `model`. Raises ValueError, in words that are about a tensor."""
    if model is None:
        raise ValueError(f"its data is in the external file {quoted(location)}, so load the model from its path")
    try:
        path = Path(os.path.realpath(model.parent / location))
        # A download cache keeps a model and its data in one store, with links to both in the folder that users see.
        if not (path.is_relative_to(model.parent.resolve()) or _is_stored_with(model, location, path)):
            raise ValueError(f"its external data {quoted(location)} is outside the model's folder")
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError(f"its external data {quoted(location)} is not a file")
        with path.open("rb") as file:
            return FileBytes(path, os.fstat(file.fileno()))
    except FileNotFoundError:
        raise ValueError(f"its external data file {quoted(location)} is missing") from None
    except OSError as error:
        raise ValueError(f"its external data {quoted(location)} cannot be read: {error.strerror}") from None


def _is_stored_with(model: Path, location: str, target: Path) -> bool:
    """Whether `location` is a link in the model's folder to a file right beside the model's own."""
    link = model.parent / location
    return link.parent.resolve().is_relative_to(model.parent.resolve()) and target.parent == model.resolve().parent
