"""What some of a model's files held when its session was made. The user may change or remove them at any time."""

import os
from collections.abc import Callable, Iterator, Sequence

from onnxloom.errors import ModelError
from onnxloom.executable.arenas import CACHE_LINE
from onnxloom.graph.mapped import SMALLEST_MAPPED, Bytes, pieces_of
from onnxloom.runtime.cache import Cache, NewFile, digest_of
from onnxloom.runtime.eviction import limit_bytes
from onnxloom.values import Tensor


class Snapshot:
    """The files stand one after another in one blob, so that any number of them take one file descriptor.

    `find` gives them as they now are. They are copied when first needed, which may be said at once with `copy`.
    """

    def __init__(self, find: Callable[[], Sequence[Bytes]], cache: Cache, *, copy: bool = False) -> None:
        self._find, self._cache, files = find, cache, find()
        self.sizes = tuple(file.size for file in files)
        self._unverified: Tensor | None = None
        self._data: Tensor | None = None
        if copy or sum(self.sizes) < SMALLEST_MAPPED:
            self.digest, self._data = self._copied(files)
        else:
            self.digest = digest_of(_joined(files))

    def hold(self) -> bool:
        """Whether it can do without the files from now on. It takes a copy for that only if the cache can keep one."""
        if self._data is None and self._unverified is None:
            self._unverified = self._cache.read_blob(self.digest, verify=False)
            if self._unverified is None and self._is_worth_keeping() and os.access(self._cache.folder, os.W_OK):
                self.contents()
        return self._data is not None or self._unverified is not None

    def contents(self) -> list[Tensor]:
        """The bytes of each file, which never change."""
        if self._data is None:
            self._data = self._recovered() if (kept := self._kept()) is None else kept
        start, contents = 0, []
        for size in self.sizes:
            contents.append(self._data[start : start + size])
            start += size + -size % CACHE_LINE
        return contents

    def _kept(self) -> Tensor | None:
        held, self._unverified = self._unverified, None
        if held is None:
            return self._cache.read_blob(self.digest)
        return held if digest_of(pieces_of(held)) == self.digest else None

    def _recovered(self) -> Tensor:
        try:
            files = self._find()
        except (ValueError, ModelError):
            files = []
        if tuple(file.size for file in files) == self.sizes:
            digest, data = self._copied(files)
            if digest == self.digest:
                return data
        raise ModelError(
            "The model has changed or gone since it was loaded, and the cache has no sound copy of it. Load it again."
        )

    def _copied(self, files: Sequence[Bytes]) -> tuple[str, Tensor]:
        is_small = sum(self.sizes) < SMALLEST_MAPPED
        with NewFile(Cache(choice=False) if is_small else self._cache) as copy:
            for piece in _joined(files):
                copy.write(piece)
            return copy.as_blob(keep=self._is_worth_keeping())

    def _is_worth_keeping(self) -> bool:
        """A larger copy and the model's packed weights would push each other out of the cache."""
        return self._cache.is_written and sum(self.sizes) <= limit_bytes() // 3


def _joined(files: Sequence[Bytes]) -> Iterator[memoryview]:
    padding = 0
    for file in files:
        yield memoryview(bytes(padding))
        yield from pieces_of(file)
        padding = -file.size % CACHE_LINE
