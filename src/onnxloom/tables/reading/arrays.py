"""Feeds stored as arrays: .npy, .npz, and the test_data_set folders of ONNX's own tests. Nothing is unpickled."""

import json
import math
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxloom.errors import FeedError, listed, printable, quoted
from onnxloom.executable.column_names import NameIndex
from onnxloom.graph.mapped import files_beside
from onnxloom.graph.model import ValueInfo
from onnxloom.graph.tensors import read_tensor
from onnxloom.tables.reading.array_parts import read_parts
from onnxloom.values import STRING, MapType, OptionalType, SequenceType, Value

ARRAY_SUFFIXES = (".npy", ".npz")
_INPUT_FILE = re.compile(r"input_(\d+)\.(pb|json)")
_DAMAGE = (OSError, ValueError, TypeError, EOFError, RecursionError, zipfile.BadZipFile, zlib.error, DecodeError)


def holds_arrays(path: Path) -> bool:
    return bool(_input_files(path)) if path.is_dir() else path.suffix.lower() in ARRAY_SUFFIXES


def read_arrays(inputs: Sequence[ValueInfo], path: Path, optional: Collection[str] = ()) -> dict[str, Value]:
    """Arrays named in `optional`, such as inputs that have defaults, are read too if they are there."""
    (arrays,) = read_arrays_in_parts(inputs, path, optional, math.inf)
    return arrays


def read_arrays_in_parts(
    inputs: Sequence[ValueInfo], path: Path, optional: Collection[str], part_bytes: float
) -> Iterator[dict[str, Value]]:
    """The same. A .npz file of more than `part_bytes` is divided along the first axis."""
    if path.is_dir():
        yield _read_data_set(inputs, path, optional)
        return
    with _reading(path), path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError("it is not a NumPy file")
        file.seek(0)
        stored = np.load(file, allow_pickle=False)
        arrays = {"arr_0": stored} if isinstance(stored, np.ndarray) else stored
        found = {name: name for name in optional if name in arrays}
        found |= _keys_for(inputs, [key for key in arrays if key not in found], path)
        members = [] if isinstance(stored, np.ndarray) else stored.zip.infolist()
        by_key = {member.filename.removesuffix(".npy"): member for member in members}
        size = sum(by_key[key].file_size for key in found.values() if key in by_key)
        if size <= part_bytes:
            yield {name: arrays[key] for name, key in found.items()}
        else:
            names = {name: by_key[key].filename for name, key in found.items()}
            yield from read_parts(stored.zip, names, math.ceil(size / part_bytes))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or printable(str(error)).rstrip(".")
        if "allow_pickle" in reason:
            reason = "it holds pickled objects, which can run code. Save text with array.astype(str)"
        raise FeedError(f"Cannot read {quoted(path)}: {reason}.") from None


def _keys_for(inputs: Sequence[ValueInfo], keys: list[str], path: Path) -> dict[str, str]:
    index = NameIndex(keys)
    fits = {info.name: index.exactly(info.name) or index.fitting(info.name) for info in inputs}
    if all(len(positions) == 1 for positions in fits.values()):
        return {name: keys[positions[0]] for name, positions in fits.items()}
    if len(keys) == len(inputs) and (len(keys) == 1 or keys == [f"arr_{n}" for n in range(len(keys))]):
        return dict(zip(fits, keys, strict=True))
    held = "one array" if keys == ["arr_0"] else listed(keys) or "nothing"
    raise FeedError(f"The model's inputs are {listed(fits)}, and {quoted(path)} holds {held}. Save a .npz by name.")


def _input_files(folder: Path) -> list[Path]:
    numbered = [(int(match[1]), path) for path in folder.iterdir() if (match := _INPUT_FILE.fullmatch(path.name))]
    return [path for _, path in sorted(numbered)]


def _read_data_set(inputs: Sequence[ValueInfo], folder: Path, optional: Collection[str]) -> dict[str, Value]:
    paths = _input_files(folder)
    infos = [*inputs, *map(ValueInfo, optional)]
    if not len(inputs) <= len(paths) <= len(infos):
        names = listed(info.name for info in inputs) or "none"
        raise FeedError(f"{quoted(folder)} holds {len(paths)} input files, and the model's inputs are {names}.")
    stored = [_read_value(path, info) for path, info in zip(paths, infos, strict=False)]
    by_name = dict(stored)
    if len(by_name) == len(stored) and {info.name for info in inputs} <= set(by_name) <= {i.name for i in infos}:
        return by_name
    return {info.name: value for info, (_, value) in zip(infos, stored, strict=False)}


def _read_value(path: Path, info: ValueInfo) -> tuple[str, Value]:
    """The name that the file gives its value, if any, and the value."""
    with _reading(path):
        data = path.read_bytes()
        if path.suffix == ".json":
            return "", _with_typed_keys(json.loads(data), info)
        if isinstance(info.type, SequenceType):
            return (sequence := onnx.SequenceProto.FromString(data)).name, numpy_helper.to_list(sequence)
        if isinstance(info.type, OptionalType):
            return (optional := onnx.OptionalProto.FromString(data)).name, numpy_helper.to_optional(optional)
        if isinstance(info.type, MapType):
            return (pairs := onnx.MapProto.FromString(data)).name, numpy_helper.to_dict(pairs)
        return (tensor := onnx.TensorProto.FromString(data)).name, read_tensor(tensor, files_beside(path))


def _with_typed_keys(value: Value, info: ValueInfo) -> Value:
    """JSON has only text for keys."""
    if not isinstance(info.type, MapType) or info.type.key == STRING:
        return value
    if isinstance(value, Mapping):
        return {int(key): item for key, item in value.items()}
    return [{int(key): item for key, item in dict(row).items()} for row in value]
