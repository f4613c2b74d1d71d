"""A session's executables and their banks, in the cache and in memory."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from onnxloom.compiler.targets.target import Target
from onnxloom.executable import storage
from onnxloom.executable.format import Executable
from onnxloom.executable.signature import NodeArg, Signature
from onnxloom.runtime.cache import NewFile, read_blob, read_entry, write_entry
from onnxloom.runtime.source import Source
from onnxloom.values import DType, Tensor

# A change to these folders changes no executable.
_NO_PART = frozenset(("__pycache__", "cli", "estimators", "inspection", "shipping", "tables", "training"))


class Store:
    """Everything is found by the model's content, the session's `options`, the target and the release."""

    def __init__(self, source: Source, options: object, target: Target) -> None:
        self.source, self.target, self._options = source, target, options
        self.banks: dict[str, Tensor] = {}
        self.pieces: dict[str, tuple[str, int]] = {}

    def _key(self, *parts: object) -> str:
        return blake3(ascii((_release(), self.target, self.source.digest, self._options, parts)).encode()).hexdigest()

    def signature(self) -> Signature | None:
        """That of a model which has been checked and compiled before."""
        external, signature = _read(self._key()) or ({}, None)
        return signature if self.source.has_external(external) else None

    def keep_signature(self, signature: Signature) -> None:
        write_entry(self._key(), storage.dumps((self.source.external_digests(), signature)))

    def outputs(self, infer: Callable[[], tuple[NodeArg, ...]]) -> tuple[NodeArg, ...]:
        key = self._key(self.source.external_digests(), "outputs")
        if (outputs := _read(key)) is None:
            write_entry(key, storage.dumps(outputs := infer()))
        return outputs

    def executable(self, request: object, build: Callable[[NewFile], Executable]) -> Executable:
        """From the cache, or from `build`, which writes the first of its banks and leaves that one's name open."""
        key = self._key(self.source.external_digests(), request)
        executable: Executable | None = _read(key)
        if executable is None or not all(map(self._find_bank, executable.banks)):
            with NewFile() as bank:
                executable = build(bank)
                name, data = bank.as_blob()
            self.banks.setdefault(name, data)
            executable = executable._replace(banks=(name, *executable.banks[1:]))
            write_entry(key, stored := storage.dumps(executable))
            # What runs now is what later processes will run, and it holds nothing of the graph.
            executable = storage.loads(stored, _dtype_named)
        assert executable is not None
        for digest, (number, offset) in executable.pieces.items():
            self.pieces.setdefault(digest, (executable.banks[number], offset))
        return executable

    def _find_bank(self, name: str) -> bool:
        if name not in self.banks and (data := read_blob(name)) is not None:
            self.banks[name] = data
        return name in self.banks


def _read(key: str) -> Any:
    return None if (data := read_entry(key)) is None else storage.loads(data, _dtype_named)


def _dtype_named(name: str) -> DType:
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


@cache
def _release() -> str:
    """A checkout changes while its version stands, so this is the digest of the source."""
    digest = blake3()
    for folder, inner, names in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted(set(inner) - _NO_PART)
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 - pathlib would double the time
                digest.update(file.read())
    return digest.hexdigest()
