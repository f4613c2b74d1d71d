"""The folder that keeps compiled models from one process to the next.

An *entry* is small, and is found by a key that its digest covers. A *blob* is named by the digest of its bytes. No file
is ever changed in place, so a process keeps what it has mapped when another replaces or evicts it.
"""

import contextlib
import io
import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from blake3 import blake3

from onnxloom.errors import OnnxLoomError, quoted
from onnxloom.executable.arenas import aligned_empty
from onnxloom.graph.mapped import SMALLEST_MAPPED, drop_pages, map_file
from onnxloom.values import Tensor

DEFAULT_LIMIT_MB = 8192
# Each file counts for at least this share of the limit, which bounds their number and so the time of a sweep.
_MOST_FILES = 8192
_STALE_SECONDS = 3600
_PIECE_BYTES = 8 << 20
_DIGEST_BYTES = 32
# The folder may be one that holds other things. The last kind of file is what earlier releases kept.
_OWN = re.compile(r"[0-9a-f]{64}\.(entry|blob)|(?P<temporary>\.[0-9a-f.o]{16,}\.tmp)|(?P<old>[0-9a-f]{32}\.o)")


class CacheWarning(RuntimeWarning):
    """Compiled models cannot be kept."""


# For each folder, what this process may still write to it before it sweeps again; and those that it has warned of.
_allowances: dict[Path, int] = {}
_warned: set[Path] = set()


def folder() -> Path:
    if chosen := os.environ.get("ONNXLOOM_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return Path(platformdirs.user_cache_dir("onnxloom"))


def limit_bytes() -> int:
    text = os.environ.get("ONNXLOOM_CACHE_LIMIT_MB") or str(DEFAULT_LIMIT_MB)
    if not text.strip().isdecimal():
        raise OnnxLoomError(f"ONNXLOOM_CACHE_LIMIT_MB must be a whole number of megabytes, not {quoted(text)}.")
    return int(text) << 20


def pieces_of(data: Tensor) -> Iterator[memoryview]:
    """Reading a mapped file this way keeps little of it in memory."""
    for start in range(0, data.size, _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES].data
        drop_pages(data)


def digest_of(data: Tensor) -> str:
    digest = blake3()
    for piece in pieces_of(data):
        digest.update(piece)
    return digest.hexdigest()


def read_entry(key: str) -> bytes | None:
    try:
        stored = (path := folder() / f"{key}.entry").read_bytes()
    except OSError:
        return None
    _note_use(path)
    data = stored[_DIGEST_BYTES:]
    return data if blake3(key.encode() + data).digest() == stored[:_DIGEST_BYTES] else None


def write_entry(key: str, data: bytes) -> None:
    with NewFile() as file:
        file.write(memoryview(blake3(key.encode() + data).digest() + data))
        file.publish(f"{key}.entry")


def read_blob(name: str, *, verify: bool = True) -> Tensor | None:
    """Its bytes start on a cache line."""
    try:
        with (path := folder() / f"{name}.blob").open("rb") as file:
            data = _contents(file)
    except OSError:
        return None
    _note_use(path)
    return data if not verify or digest_of(data) == name else None


def _contents(file: BinaryIO) -> Tensor:
    if (size := file.seek(0, os.SEEK_END)) >= SMALLEST_MAPPED and not isinstance(file, io.BytesIO):
        return map_file(file)
    data = aligned_empty(size, np.dtype(np.uint8))
    file.seek(0)
    file.readinto(data.data)  # type: ignore[attr-defined]
    data.flags.writeable = False
    return data


class NewFile:
    """A file on its way into the cache. If that cannot take it, it goes on in memory, with one warning."""

    def __init__(self) -> None:
        self.size, self._digest, self._folder = 0, blake3(), folder()
        self._path: Path | None = self._folder / f".{os.urandom(8).hex()}.tmp"
        self._file: BinaryIO = io.BytesIO()
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = self._path.open("x+b")
        except OSError as error:
            self._path = None
            _warn(self._folder, error)

    def __enter__(self) -> "NewFile":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        if self._path is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def write(self, data: memoryview) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            assert self._path is not None
            _warn(self._folder, error)
            with self._path.open("rb") as written:
                memory = io.BytesIO(written.read(self.size))
            self.__exit__()
            self._file, self._path = memory, None
            memory.seek(self.size)
            memory.write(data)
        self._digest.update(data)
        self.size += len(data)

    def as_blob(self) -> tuple[str, Tensor]:
        name, data = self._digest.hexdigest(), _contents(self._file)
        self.publish(f"{name}.blob")
        return name, data

    def publish(self, name: str) -> None:
        if self._path is None or self.size > (limit := limit_bytes()):
            return
        try:
            self._file.close()
            self._path.replace(self._folder / name)
            _allowances[self._folder] = _allowances.get(self._folder, 0) - max(self.size, limit // _MOST_FILES)
            if _allowances[self._folder] < 0:
                _allowances[self._folder] = _sweep(self._folder, limit)
        except OSError as error:
            _warn(self._folder, error)


def _sweep(folder: Path, limit: int) -> int:
    """Removes stale files, and the least recently used if there are too many. Gives the room to use until the next."""
    files, now = list[tuple[float, int, Path]](), time.time()
    for item in os.scandir(folder):
        with contextlib.suppress(OSError):
            if match := _OWN.fullmatch(item.name):
                status, path = item.stat(), Path(item.path)
                if match["old"] or (match["temporary"] and status.st_mtime < now - _STALE_SECONDS):
                    path.unlink()
                elif not match["temporary"]:
                    files.append((status.st_mtime, max(status.st_size, limit // _MOST_FILES), path))
    total = sum(size for _, size, _ in files)
    # A full cache is cut by a little more than it must be, so that not every write needs a sweep.
    for _, size, path in sorted(files)[:-1] if total > limit else ():
        if total > limit - limit // 16:
            with contextlib.suppress(OSError):
                path.unlink()
            total -= size
    return min(limit - total, limit // 16)


def _note_use(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _warn(folder: Path, error: OSError) -> None:
    if folder not in _warned:
        _warned.add(folder)
        warnings.warn(
            f"The cache folder {quoted(folder)} cannot be written ({error.strerror}), so every process compiles its "
            "models again. Set ONNXLOOM_CACHE_DIR to a folder that can be.",
            CacheWarning,
            stacklevel=2,
        )
