"""A session's model: known by its content at once, and parsed only if something needs more than its executables."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
from blake3 import blake3

from onnxloom.errors import ModelError, quoted
from onnxloom.graph.mapped import SMALLEST_MAPPED, files_beside, model_bytes
from onnxloom.runtime import cache
from onnxloom.values import Tensor

if TYPE_CHECKING:
    from onnxloom.graph.load import ModelSource
    from onnxloom.graph.model import Model


class Source:
    """The user's file may change or go, so a large model is mapped from a copy in the cache.

    `digest` covers the model but not its external data, which is known only to a parser or to an earlier process.
    """

    def __init__(self, given: ModelSource | Model) -> None:
        self._path = Path(given).absolute() if isinstance(given, str | os.PathLike) else None
        self._label = quoted(given) if self._path else "The data"
        self._beside, self._external = files_beside(self._path), dict[str, str]()
        self._given: ModelSource | Model | None = given
        self._data, self._is_verified = _bytes_of(given), True
        self._model: Model | None = None
        if self._data is None:
            self.digest = _digest_of_graph(self.model())
            return
        self.digest = cache.digest_of(self._data)
        if self._data.size >= SMALLEST_MAPPED:
            if (copy := cache.read_blob(self.digest, verify=False)) is None:
                self._keep(self._data)
            else:
                self._data, self._is_verified = copy, False
        if self._path or self._data.size >= SMALLEST_MAPPED:
            self._given = None

    def _keep(self, data: Tensor) -> None:
        with cache.NewFile() as file:
            for piece in cache.pieces_of(data):
                file.write(piece)
            self.digest, self._data = file.as_blob()

    def settle(self) -> None:
        """From now on, what the caller does to the object that it gave changes nothing."""
        self._given = None

    def model(self) -> Model:
        from onnxloom.graph.load import load_model, read_model

        if self._model is None:
            if self._given is not None:
                self._model = load_model(self._given)
            else:
                self._model = read_model(self._verified(), self._label, self._file, views=True)
        return self._model

    def _verified(self) -> Tensor:
        assert self._data is not None
        if not self._is_verified and cache.digest_of(self._data) != self.digest:
            (cache.folder() / f"{self.digest}.blob").unlink(missing_ok=True)
            original = self._given_again()
            if original is None or cache.digest_of(original) != self.digest:
                raise ModelError("The cache's copy of the model was damaged, and is now removed. Load the model again.")
            self._keep(original)
        self._is_verified = True
        return self._data

    def _given_again(self) -> Tensor | None:
        return model_bytes(self._path) if self._path else None

    def _file(self, location: str) -> Tensor:
        data = self._beside(location)
        if location not in self._external:
            self._external[location] = cache.digest_of(data)
        return data

    def external_digests(self) -> dict[str, str]:
        """Of the files that the model has been found to need."""
        return dict(sorted(self._external.items()))

    def has_external(self, digests: Mapping[str, str]) -> bool:
        try:
            for location in digests:
                self._file(location)
        except ValueError:
            return False
        return all(self._external[location] == digest for location, digest in digests.items())


def _bytes_of(given: ModelSource | Model) -> Tensor | None:
    if isinstance(given, str | os.PathLike):
        return model_bytes(Path(given))
    if isinstance(given, bytes | bytearray | memoryview):
        return np.frombuffer(bytes(given), np.uint8)
    if "onnx" in sys.modules and isinstance(given, sys.modules["onnx"].ModelProto):
        from google.protobuf.message import EncodeError

        try:
            return np.frombuffer(given.SerializeToString(), np.uint8)
        except EncodeError:  # It is past 2 GiB.
            pass
    return None


def _digest_of_graph(model: Model) -> str:
    digest = blake3()
    pickler = pickle.Pickler(SimpleNamespace(write=lambda data: digest.update(bytes(data))), pickle.HIGHEST_PROTOCOL)
    # With no memo, the bytes do not depend on which equal objects are one and the same.
    pickler.fast = True
    pickler.dump(model)
    return digest.hexdigest()
