"""Files as read-only arrays of bytes. Their pages take memory only once they are read."""

import mmap
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from onnxloom.errors import ModelError, quoted
from onnxloom.limits import MAX_MODEL_BYTES
from onnxloom.values import Tensor

# The bytes of the external file at a location.
ExternalFiles: TypeAlias = Callable[[str], Tensor]
# A map holds a file descriptor, which a smaller file is not worth.
SMALLEST_MAPPED = 4 << 20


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


def model_bytes(path: Path) -> Tensor:
    try:
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > MAX_MODEL_BYTES:
                raise ModelError(f"{quoted(path)} is not an ONNX model: it is past the format's limit of 2 GiB.")
            return map_file(file) if size >= SMALLEST_MAPPED else np.frombuffer(file.read(), np.uint8)
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read the model {quoted(path)}: {getattr(error, 'strerror', error)}.") from None


def files_beside(model: Path | None) -> ExternalFiles:
    """Maps files read-only, and only from inside the folder of the file `model`."""
    mapped: dict[str, Tensor] = {}

    def read(location: str) -> Tensor:
        if model is None:
            raise ValueError(f"its data is in the external file {quoted(location)}, so load the model from its path")
        if location not in mapped:
            try:
                mapped[location] = _external_file(model, location)
            except FileNotFoundError:
                raise ValueError(f"its external data file {quoted(location)} is missing") from None
            except OSError as error:
                raise ValueError(f"its external data {quoted(location)} cannot be read: {error.strerror}") from None
        return mapped[location]

    return read


def _external_file(model: Path, location: str) -> Tensor:
    path = Path(os.path.realpath(model.parent / location))
    # A download cache keeps a model and its data in one store, with links to both in the folder that users see.
    if not (path.is_relative_to(model.parent.resolve()) or _is_stored_with(model, location, path)):
        raise ValueError(f"its external data {quoted(location)} is outside the model's folder")
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"its external data {quoted(location)} is not a file")
    with path.open("rb") as file:
        return map_file(file)


def _is_stored_with(model: Path, location: str, target: Path) -> bool:
    """Whether `location` is a link in the model's folder to a file right beside the model's own."""
    link = model.parent / location
    return link.parent.resolve().is_relative_to(model.parent.resolve()) and target.parent == model.resolve().parent
