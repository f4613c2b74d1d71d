"""A session's model: known by its content at once, and parsed only if something needs more than its executables."""

from __future__ import annotations

import functools
import json
import os
import pickle
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
from blake3 import blake3

from onnxloom.errors import quoted
from onnxloom.graph.mapped import SMALLEST_MAPPED, Bytes, FileBytes, external_file, model_file, pieces_of
from onnxloom.runtime.cache import Cache, digest_of
from onnxloom.runtime.snapshot import Snapshot
from onnxloom.values import Tensor

if TYPE_CHECKING:
    from onnxloom.graph.load import ModelSource
    from onnxloom.graph.model import Model


class Source:
    """`digest` covers the model but not its external data, which is known only to a parser or to an earlier process."""

    def __init__(self, given: ModelSource | Model, cache: Cache) -> None:
        self.cache = cache
        self._path = Path(given).absolute() if isinstance(given, str | os.PathLike) else None
        self._label = quoted(given) if self._path else "The data"
        self._model: Model | None = None
        self._locations: Sequence[str] = ()
        self._external: Snapshot | None = None
        self._own: Snapshot | Tensor | None = None
        data = _bytes_of(given)
        is_large = data is not None and data.size >= SMALLEST_MAPPED
        self._given = None if self._path or is_large else given
        # Bytes in memory that the cache may take, so that their memory can be freed.
        self._to_copy: list[Bytes] = []
        if data is None:
            self.digest = _digest_of_graph(self.model())
            return
        if isinstance(data, FileBytes):
            self._own = Snapshot(functools.partial(_model_files, data.path), cache)
        elif is_large and cache.is_written:
            self._to_copy.append(data)
            self._own = Snapshot(self._to_copy.copy, cache)
        else:
            self._own = data
        self.digest = self._own.digest if isinstance(self._own, Snapshot) else digest_of(pieces_of(self._own))

    def content(self) -> tuple[object, ...]:
        """Stands for the model with as much of its external data as is known."""
        return (self.digest, self._external.sizes, self._external.digest) if self._external else (self.digest,)

    def recall_external(self) -> None:
        """Reads the external files that an earlier process found the model to need."""
        if self._path and not self._external and (entry := self.cache.read_entry(self._locations_key())):
            # A parser will say which tensor lacks its file.
            with suppress(ValueError):
                self._take_external(json.loads(entry), copy=False)

    def settle(self) -> None:
        """From now on, what the caller does to the object or the files that it gave changes nothing."""
        self._given = None
        if isinstance(self._own, Snapshot) and self._own.hold():
            self._to_copy.clear()
        if self._external:
            self._external.hold()

    def model(self) -> Model:
        from onnxloom.graph.load import load_model

        if self._model is None:
            self._model = self._parsed() if self._given is None else load_model(self._given)
        return self._model

    def _parsed(self) -> Model:
        from onnxloom.graph.load import external_locations, parse_thinly, read_model

        assert self._own is not None
        data = self._own.contents()[0] if isinstance(self._own, Snapshot) else self._own
        proto = parse_thinly(data, self._label)
        external = functools.cache(lambda: self._external_files(external_locations(proto)))

        def file(location: str) -> Tensor:
            if location not in external():
                # This raises the reason, unless the file has come since.
                external_file(self._path, location)
                raise ValueError(f"its external data file {quoted(location)} was missing when the model was loaded")
            return external()[location]

        return read_model(proto, data, file)

    def _external_files(self, locations: list[str]) -> dict[str, Tensor]:
        self.recall_external()
        if not self._external and (readable := [name for name in locations if _is_readable(self._path, name)]):
            self._take_external(readable, copy=True)
            if readable == locations:
                self.cache.write_entry(self._locations_key(), json.dumps(locations).encode())
        return dict(zip(self._locations, self._external.contents(), strict=True)) if self._external else {}

    def _take_external(self, locations: Sequence[str], *, copy: bool) -> None:
        find = functools.partial(_files_beside, self._path, locations)
        self.cache.is_private |= any(self.cache.would_expose(file.path) for file in find())
        self._locations, self._external = locations, Snapshot(find, self.cache, copy=copy)

    def _locations_key(self) -> str:
        return blake3(f"the external files of {self.digest}".encode()).hexdigest()


def _model_files(path: Path) -> list[Bytes]:
    return [model_file(path)]


def _files_beside(model: Path | None, locations: Iterable[str]) -> list[FileBytes]:
    return [external_file(model, location) for location in locations]


def _is_readable(model: Path | None, location: str) -> bool:
    try:
        external_file(model, location)
    except ValueError:
        return False
    return True


def _bytes_of(given: ModelSource | Model) -> Bytes | None:
    if isinstance(given, str | os.PathLike):
        return model_file(Path(given))
    if isinstance(given, bytes | bytearray | memoryview):
        return np.frombuffer(bytes(given), np.uint8)
    if "onnx" in sys.modules and isinstance(given, sys.modules["onnx"].ModelProto):
        from google.protobuf.message import EncodeError

        try:
            return np.frombuffer(given.SerializeToString(), np.uint8)
        except EncodeError:  # It is past 2 GiB.
            pass
    return None


def _flat(data: bytes | pickle.PickleBuffer) -> bytes | memoryview:
    return data.raw() if isinstance(data, pickle.PickleBuffer) else data


def _digest_of_graph(model: Model) -> str:
    digest = blake3()
    pickler = pickle.Pickler(SimpleNamespace(write=lambda data: digest.update(_flat(data))), pickle.HIGHEST_PROTOCOL)
    # With no memo, the bytes do not depend on which equal objects are one and the same.
    pickler.fast = True
    pickler.dump(model)
    return digest.hexdigest()
