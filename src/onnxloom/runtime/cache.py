"""The folder that keeps compiled models from one process to the next.

An *entry* is small, and is found by a key that its digest covers. A *blob* is named by the digest of its bytes, and is
mapped. No file is changed in place, and no sound blob is replaced, since on NFS that would break another host's map.
"""

import contextlib
import ctypes
import os
import stat
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from blake3 import blake3

from onnxloom.errors import OnnxLoomError, quoted
from onnxloom.executable.arenas import CACHE_LINE, address_of, aligned_empty
from onnxloom.graph.mapped import SMALLEST_MAPPED, map_file, pieces_of
from onnxloom.runtime.eviction import limit_bytes, note_written
from onnxloom.runtime.file_lock import file_lock
from onnxloom.values import Tensor

_DIGEST_BYTES = 32
_warned: set[Path] = set()


class CacheWarning(RuntimeWarning):
    """Compiled models cannot be kept."""


def digest_of(pieces: Iterable[memoryview]) -> str:
    digest = blake3()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


class Cache:
    """The folder as one model uses it. Unless it `is_written` it is only read, since even code holds weights.

    With a `choice` of None it is written only if the model is on a disk already, as the file `model_path`: any other
    may just have been decrypted. The files of a model that `is_private` are for this user alone.
    """

    def __init__(self, choice: bool | None, model_path: str | None = None, is_private: bool = False) -> None:
        if not (choice is None or isinstance(choice, bool | np.bool_)):
            raise OnnxLoomError(
                f"cache must be True, False or None, not {quoted(choice)}. ONNXLOOM_CACHE_DIR chooses the folder."
            )
        self.choice, self.model_path = choice, model_path and str(Path(model_path).absolute())
        file = _file_on_disk(model_path)
        self.is_written = file is not None if choice is None else bool(choice)
        # A folder that the user has chosen may be meant for another user, as in a container.
        if chosen := os.environ.get("ONNXLOOM_CACHE_DIR"):
            self.folder, self._folder_mode = Path(chosen).expanduser().absolute(), 0o755
        else:
            import platformdirs

            self.folder, self._folder_mode = Path(platformdirs.user_cache_dir("onnxloom")), 0o700
        self.is_private = is_private or (file is not None and self.would_expose(file))

    def would_expose(self, file: Path) -> bool:
        """Whether others are kept from the file: by its own mode, or by a folder that does not hold the cache too."""
        try:
            folders = {*file.resolve().parents} - {*(own := self.folder.resolve()).parents, own}
            is_reached = all(folder.stat().st_mode & stat.S_IXOTH for folder in folders)
            return not (is_reached and file.stat().st_mode & stat.S_IROTH)
        except (OSError, RuntimeError):
            return True

    def read_entry(self, key: str) -> bytes | None:
        try:
            stored = (path := self.folder / f"{key}.entry").read_bytes()
        except OSError:
            return None
        self._note_use(path)
        data = stored[_DIGEST_BYTES:]
        return data if blake3(key.encode() + data).digest() == stored[:_DIGEST_BYTES] else None

    def write_entry(self, key: str, data: bytes) -> None:
        if self.is_written and self.read_entry(key) != data:
            with NewFile(self) as file:
                file.write(memoryview(blake3(key.encode() + data).digest() + data))
                file.as_entry(key)

    def read_blob(self, name: str, *, verify: bool = True) -> Tensor | None:
        """Its bytes start on a cache line."""
        try:
            with (path := self.folder / f"{name}.blob").open("rb") as file:
                data = _contents(file)
        except OSError:
            return None
        self._note_use(path)
        return data if not verify or digest_of(pieces_of(data)) == name else None

    def lock(self, key: str) -> contextlib.AbstractContextManager[None]:
        """Held while making what `key` stands for, so that other processes can wait for it and not make it too."""
        if self.is_written:
            with contextlib.suppress(OSError):
                self.make_folder()
                return file_lock(self.folder / f".{key}.lock")
        return contextlib.nullcontext()

    def make_folder(self) -> None:
        self.folder.mkdir(self._folder_mode, parents=True, exist_ok=True)

    def _note_use(self, path: Path) -> None:
        if self.is_written:
            with contextlib.suppress(OSError):
                os.utime(path)


class NewFile:
    """A file on its way into the cache. It is in memory if the cache is not written or, with a warning, cannot be."""

    def __init__(self, cache: Cache) -> None:
        self.size, self._digest, self._cache = 0, blake3(), cache
        self._path = cache.folder / f".{os.urandom(8).hex()}.tmp"
        self._file: BinaryIO | None = None
        self._memory = bytearray()
        if cache.is_written:
            mode = 0o600 if cache.is_private else 0o644
            try:
                cache.make_folder()
                self._file = open(self._path, "x+b", opener=lambda path, flags: os.open(path, flags, mode))  # noqa: SIM115
            except OSError as error:
                _warn(cache.folder, error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
            with contextlib.suppress(OSError):
                self._path.unlink()
            self._file = None

    def write(self, data: memoryview) -> None:
        if self._file is not None:
            try:
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                _warn(self._cache.folder, error)
                with self._path.open("rb") as written:
                    self._memory = bytearray(written.read(self.size))
                self.__exit__()
        if self._file is None:
            self._memory += data
        self._digest.update(data)
        self.size += len(data)

    def as_entry(self, key: str) -> None:
        if self._file is not None and self.size <= limit_bytes():
            try:
                self._file.close()
                self._path.replace(self._cache.folder / f"{key}.entry")
                note_written(self._cache.folder, self.size)
            except OSError as error:
                _warn(self._cache.folder, error)

    def as_blob(self, *, keep: bool = True) -> tuple[str, Tensor]:
        """Its name and bytes. One that is not kept is on the disk only for as long as they are mapped."""
        name = self._digest.hexdigest()
        if self._file is None:
            return name, _aligned(self._memory)
        # This outlasts the folder's removal. Windows renames no file that is open or mapped.
        own = None if sys.platform == "win32" else _contents(self._file)
        self._file.close()
        if keep and self.size <= limit_bytes():
            try:
                return name, self._published(name)
            except OSError as error:
                _warn(self._cache.folder, error)
        if sys.platform == "win32":
            with open(self._path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_TEMPORARY)) as file:
                own = _contents(file)
        assert own is not None
        return name, own

    def _published(self, name: str) -> Tensor:
        path = self._cache.folder / f"{name}.blob"
        try:
            # Each fails if the name is taken.
            (os.rename if sys.platform == "win32" else os.link)(self._path, path)
        except OSError:
            if (sound := self._cache.read_blob(name)) is not None:
                return sound
            # The blob is damaged, or this file system has no links.
            self._path.replace(path)
        with path.open("rb") as file:
            data = _contents(file)
        note_written(self._cache.folder, self.size)
        return data


def _file_on_disk(path: str | None) -> Path | None:
    """A path may also lead to a pipe, or to a file in memory, which has no link."""
    with contextlib.suppress(OSError, ValueError):
        if path is not None and stat.S_ISREG((status := Path(path).stat()).st_mode) and status.st_nlink:
            return Path(path)
    return None


def _contents(file: BinaryIO) -> Tensor:
    if (size := os.fstat(file.fileno()).st_size) >= SMALLEST_MAPPED:
        return map_file(file)
    data = aligned_empty(size, np.dtype(np.uint8))
    file.seek(0)
    file.readinto(data.data)  # type: ignore[attr-defined]
    data.flags.writeable = False
    return data


def _aligned(memory: bytearray) -> Tensor:
    """Moves the bytes to a cache line in place, since a copy would double a large model."""
    size = len(memory)
    memory += bytes(CACHE_LINE)
    whole = np.frombuffer(memory, np.uint8)
    data = whole[-address_of(whole) % CACHE_LINE :][:size]
    ctypes.memmove(address_of(data), address_of(whole), size)
    data.flags.writeable = False
    return data


def _warn(folder: Path, error: OSError) -> None:
    if folder not in _warned:
        _warned.add(folder)
        warnings.warn(
            f"The cache folder {quoted(folder)} cannot be written ({error.strerror}), so every process compiles its "
            "models again. Set ONNXLOOM_CACHE_DIR to a folder that can be.",
            CacheWarning,
            stacklevel=2,
        )
