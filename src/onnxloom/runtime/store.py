"""A session's executables and their constant pools, in the cache and in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from blake3 import blake3

from onnxloom.compiler.targets.target import Target
from onnxloom.executable import storage
from onnxloom.executable.format import Executable
from onnxloom.executable.signature import NodeArg, Signature
from onnxloom.garbage import fewer_collections
from onnxloom.runtime.cache import NewFile
from onnxloom.runtime.release import release
from onnxloom.runtime.source import Source
from onnxloom.values import DType, Tensor


class Store:
    """Everything is found by the model's content, the session's `options`, the target and the release.

    Of the processes that need the same thing at once, one makes it and the others wait.
    """

    def __init__(self, source: Source, options: object, target: Target) -> None:
        self.source, self.target, self._options, self._cache = source, target, options, source.cache
        self.pools: dict[str, Tensor] = {}
        self.pieces: dict[str, tuple[str, int]] = {}

    def _key(self, *parts: object) -> str:
        whole = release(), self.target, self.source.content(), self._options, parts
        return blake3(ascii(whole).encode()).hexdigest()

    def _read(self, key: str) -> Any:
        return None if (data := self._cache.read_entry(key)) is None else storage.loads(data, _dtype_named)

    def signature(self, check: Callable[[], Signature]) -> Signature:
        """From the cache if the model has been checked before, or else from `check`, which parses it."""
        if (signature := self._known_signature()) is None:
            with self._cache.lock(self.source.digest), fewer_collections():
                if (signature := self._known_signature()) is None:
                    signature = check()
                    self._cache.write_entry(self._key(), storage.dumps(signature))
        return signature

    def _known_signature(self) -> Signature | None:
        self.source.recall_external()
        return self._read(self._key())

    def outputs(self, infer: Callable[[], tuple[NodeArg, ...]]) -> tuple[NodeArg, ...]:
        if (outputs := self._read(key := self._key("outputs"))) is None:
            self._cache.write_entry(key, storage.dumps(outputs := infer()))
        return outputs

    def executable(self, request: object, build: Callable[[NewFile], Executable]) -> Executable:
        """From the cache, or from `build`, which writes the first of its pools and leaves that one's name open."""
        if (executable := self._known_executable(key := self._key(request))) is None:
            with self._cache.lock(key):
                executable = self._known_executable(key) or self._built(key, build)
        for digest, (number, offset) in executable.pieces.items():
            self.pieces.setdefault(digest, (executable.pools[number], offset))
        return executable

    def _known_executable(self, key: str) -> Executable | None:
        executable = self._read(key)
        return executable if executable is not None and all(map(self._find_pool, executable.pools)) else None

    def _built(self, key: str, build: Callable[[NewFile], Executable]) -> Executable:
        with NewFile(self._cache) as pool, fewer_collections():
            executable = build(pool)
            name, data = pool.as_blob()
        self.pools.setdefault(name, data)
        stored = storage.dumps(executable._replace(pools=(name, *executable.pools[1:])))
        self._cache.write_entry(key, stored)
        # What runs now is what later processes will run, and it holds nothing of the graph.
        return storage.loads(stored, _dtype_named)

    def _find_pool(self, name: str) -> bool:
        if name not in self.pools and (data := self._cache.read_blob(name)) is not None:
            self.pools[name] = data
        return name in self.pools


def _dtype_named(name: str) -> DType:
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))
