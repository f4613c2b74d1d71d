"""Files as read-only arrays of bytes: mapped if they never change, and read piece by piece if they are the user's."""

import io
import mmap
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, BinaryIO, TypeAlias

import numpy as np

from onnxloom.errors import ModelError, quoted
from onnxloom.limits import MAX_MODEL_BYTES
from onnxloom.values import Tensor

# A map holds a file descriptor, which a smaller file is not worth. A process may have as few as 256.
SMALLEST_MAPPED, _MOST_MAPPED = 4 << 20, 64
# A piece that is read should stay in the processor's cache until it is used.
_READ_PIECE_BYTES, _MAPPED_PIECE_BYTES = 128 << 10, 8 << 20
# A tensor that holds sizes, axes or a few settings is smaller than this.
_SMALLEST_UNREAD = 64 << 10


class OpenFile:
    """Its slices are read through the file's buffer."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def __getitem__(self, span: slice) -> bytes:
        self._file.seek(span.start)
        return self._file.read(span.stop - span.start)


class FileBytes:
    """A file that its owner may change, under which a map would crash. A slice of it is a copy, or else an error.

    It holds no file descriptor.
    """

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self.path, self.size = path.absolute(), status.st_size
        self._status = status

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

    @contextmanager
    def opened(self) -> Iterator[OpenFile]:
        with self._opened() as file:
            yield OpenFile(file)

    def check_not_rewritten(self) -> None:
        """A file that is removed, or replaced by another, still has its bytes for whoever maps it."""
        with suppress(OSError):
            if os.path.samestat(now := self.path.stat(), self._status) and _version(now) != _version(self._status):
                raise ModelError(f"{quoted(self.path)} has changed since it was loaded. Load the model again.")

    def _fill(self, buffer: memoryview, file: io.BufferedReader) -> None:
        if file.readinto(buffer) < len(buffer):
            raise self._changed()

    @contextmanager
    def _opened(self) -> Iterator[io.BufferedReader]:
        try:
            with self.path.open("rb") as file:
                yield file
                if _version(os.fstat(file.fileno())) != _version(self._status):
                    raise self._changed()
        except OSError as error:
            raise ModelError(f"Cannot read {quoted(self.path)}: {error.strerror}.") from None

    def _changed(self) -> ModelError:
        return ModelError(f"{quoted(self.path)} changed while it was being read. Load the model again.")


class _UserMap(mmap.mmap):
    file: FileBytes


class Skimmed(FileBytes):
    """For a caller that needs the values of small tensors only. Large slices are mapped, and so cost nothing.

    Whoever reads one after all calls `check_readable` first.
    """

    def __init__(self, file: FileBytes) -> None:
        super().__init__(file.path, file._status)
        with self._opened() as opened:
            self._map = _UserMap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        self._map.file = file

    def __getitem__(self, span: slice) -> Tensor:
        mapped = np.frombuffer(self._map, np.uint8)[span]
        return mapped if mapped.size >= _SMALLEST_UNREAD else super().__getitem__(span)


def spooled(file: FileBytes) -> Tensor:
    """For a caller that reads every tensor once: a map of a temporary copy, which no one else can change."""
    import tempfile

    try:
        with tempfile.TemporaryFile() as copy:
            copy.writelines(file.pieces())
            copy.flush()
            return map_file(copy)
    except OSError as error:
        raise ModelError(
            f"Cannot copy {quoted(file.path)} to the temporary folder: {error.strerror}. TMPDIR chooses another."
        ) from None


Bytes: TypeAlias = Tensor | FileBytes
# Spares memory the tensors of a large external file: `Skimmed` or `spooled`.
Mapper: TypeAlias = Callable[[FileBytes], Bytes]
# The bytes of the external file at a location.
ExternalFiles: TypeAlias = Callable[[str], Bytes]


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns


def map_file(file: IO[bytes]) -> Tensor:
    size = os.fstat(file.fileno()).st_size
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b"", np.uint8)


def _owner(array: Bytes) -> object:
    owner: object = array
    while (base := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = base
    return owner


def check_readable(array: Tensor) -> None:
    """Raises ModelError if the array lies in a skimmed file that has changed since."""
    if isinstance(owner := _owner(array), _UserMap):
        owner.file.check_not_rewritten()


def drop_pages(array: Bytes) -> None:
    """If the array lies in a mapped file, all that was read of that leaves memory. It is read again when needed."""
    owner = _owner(array)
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


def files_beside(model: Path | None, mapper: Mapper | None = None) -> ExternalFiles:
    n_mapped = 0

    @cache
    def file(location: str) -> Bytes:
        nonlocal n_mapped
        found = external_file(model, location)
        if mapper is None or found.size < SMALLEST_MAPPED or n_mapped == _MOST_MAPPED:
            return found
        n_mapped += 1
        return mapper(found)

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
