"""LabelEncoder, CategoryMapper and OneHotEncoder. Strings reach them on both engines, so one row takes a short cut."""

from itertools import repeat
from typing import NamedTuple

import numpy as np

from onnxloom.errors import quoted
from onnxloom.graph.builder import frozen
from onnxloom.graph.model import ML, Node
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.limits import check_tensor_size
from onnxloom.opset.ml_attributes import FLOAT32, INT64, check_lengths, read_keys, read_list, score_dtype
from onnxloom.opset.schemas import attribute_value
from onnxloom.values import STRING, DType, Tensor, dtype_name

_LIST_DTYPES = {"string": STRING, "int64": INT64, "float": FLOAT32}
# Up to this many categories, one-hot rows are copied out of an identity matrix.
_LARGEST_EYE = 256
# Stands in for NaN and huge floats, whose cast to an integer is undefined, and gives zero on some processors.
NO_CATEGORY = -(2.0**63)


class KeyIndex:
    """Finds values among `keys`. The last of equal keys wins, NaN matches NaN, and a miss is `len(keys)`."""

    def __init__(self, keys: Tensor) -> None:
        self.miss = keys.size
        self._dtype, self._is_text = keys.dtype, keys.dtype == STRING
        self._by_key = {key: position for position, key in enumerate(keys.tolist())}
        if not self._is_text:
            self._sorted, from_end = np.unique(keys[::-1], return_index=True)
            self._positions = keys.size - 1 - from_end

    def find_one(self, x: Tensor) -> int:
        """The position of the only element of `x`."""
        key = x.item()
        if key != key or (type(key) is str) != self._is_text:
            return self.find(x).item()
        return self._by_key.get(key, self.miss)

    def find(self, x: Tensor) -> Tensor:
        """The position of each element of `x`, flat."""
        if (x.dtype == STRING) != self._is_text:
            raise ValueError(f"its keys are of type {dtype_name(self._dtype)}")
        flat = x.reshape(-1)
        if self._is_text or not self.miss:
            return np.fromiter(map(self._by_key.get, flat.tolist(), repeat(self.miss)), np.intp, flat.size)
        places = np.minimum(np.searchsorted(self._sorted, flat), self._sorted.size - 1)
        nearest = self._sorted[places]
        return np.where((nearest == flat) | (np.isnan(nearest) & np.isnan(flat)), self._positions[places], self.miss)


class Lookup(NamedTuple):
    """`values` has an entry for each key, and then the default."""

    keys: Tensor
    values: Tensor


def _lookup(keys: Tensor, values: Tensor, default: object) -> Lookup:
    check_lengths(**{"the list of keys": keys, "the list of values": values})
    return Lookup(keys, frozen(np.concatenate([values, np.array([default], values.dtype)])))


def _default(node: Node, dtype: DType) -> object:
    if "default_tensor" in node.attributes:
        default = node.attributes["default_tensor"].value
        if default.size != 1 or (default.dtype == STRING) != (dtype == STRING):
            raise ValueError(f"default_tensor must hold one value of type {dtype_name(dtype)}")
        return default.astype(dtype).item()
    name = "default_string" if dtype == STRING else "default_float" if dtype.kind == "f" else "default_int64"
    return np.array(attribute_value(node, name), STRING if dtype == STRING else None).astype(dtype).item()


def _one_list(node: Node, stem: str) -> Tensor:
    found = [
        read_list(node, name, t) for kind, t in _LIST_DTYPES.items() if (name := f"{stem}_{kind}s") in node.attributes
    ]
    if f"{stem}_tensor" in node.attributes:
        found.append(node.attributes[f"{stem}_tensor"].value.reshape(-1))
    found = [values for values in found if values.size] or found[:1]
    if len(found) != 1:
        raise ValueError(f"it needs exactly one {stem}_* attribute, and has {len(found)}")
    return found[0]


def decode_label_encoder(node: Node) -> Lookup:
    """For the operator from opset 2 on."""
    values = _one_list(node, "values")
    return _lookup(_one_list(node, "keys"), values, _default(node, values.dtype))


def decode_lookup(node: Node, *, from_text: bool) -> Lookup:
    """For either encoder. CategoryMapper and the first LabelEncoder go both ways, as their input says."""
    if node.op_type == "CategoryMapper":
        texts, numbers = read_list(node, "cats_strings", STRING), read_list(node, "cats_int64s", INT64)
    elif node.version < 2:
        texts = read_list(node, "classes_strings", STRING)
        numbers = np.arange(texts.size)
    else:
        return decode_label_encoder(node)
    keys, values = (texts, numbers) if from_text else (numbers, texts)
    return _lookup(keys, values, _default(node, values.dtype))


def decode_categories(node: Node) -> Tensor:
    """The categories of a OneHotEncoder."""
    return read_keys(node, "cats_strings", "cats_int64s")


def _mapper(lookup: Lookup, index_type: type[KeyIndex]) -> Kernel:
    index, values = index_type(lookup.keys), lookup.values

    def run(x: Tensor) -> Tensor:
        if x.size == 1:
            return values[index.find_one(x), ...].reshape(x.shape)
        return values.take(index.find(x)).reshape(x.shape)

    return run


@kernel_factory("LabelEncoder", "CategoryMapper", domain=ML)
def label_encoder(*, node: Node, index_type: type[KeyIndex] = KeyIndex) -> Kernel:
    if node.op_type == "LabelEncoder" and node.version >= 2:
        return _mapper(decode_label_encoder(node), index_type)
    to_numbers, to_texts = (_mapper(decode_lookup(node, from_text=way), index_type) for way in (True, False))
    return lambda x: to_numbers(x) if x.dtype == STRING else to_texts(x)


@kernel_factory("OneHotEncoder", domain=ML)
def one_hot_encoder(*, node: Node, zeros: int) -> Kernel:
    index, dtype = KeyIndex(decode_categories(node)), score_dtype(node)
    count = index.miss
    eye = frozen(np.eye(count + 1, count, dtype=dtype)) if count <= _LARGEST_EYE else None

    def run(x: Tensor) -> Tensor:
        keys = np.where(np.abs(x) < -NO_CATEGORY, x, NO_CATEGORY).astype(INT64) if x.dtype.kind == "f" else x
        if x.size == 1 and eye is not None and ((position := index.find_one(keys)) < count or zeros):
            return eye[position].reshape(*x.shape, count)
        positions = index.find(keys)
        if not zeros and (unknown := positions == count).any():
            raise ValueError(f"the category {quoted(x.reshape(-1)[unknown][0])} is unknown")
        if eye is not None:
            return eye.take(positions, axis=0).reshape(*x.shape, count)
        encoded = np.zeros(check_tensor_size((x.size, count), dtype), dtype)
        known = np.flatnonzero(positions < count)
        encoded[known, positions[known]] = 1
        return encoded.reshape(*x.shape, count)

    return run
