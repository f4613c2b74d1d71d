"""Operators between maps and tensors."""

from collections import deque
from itertools import repeat
from operator import setitem
from typing import Any

import numpy as np

from onnxloom.errors import quoted
from onnxloom.graph.model import ML, Node
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.limits import check_tensor_size
from onnxloom.opset.ml_attributes import FLOAT32, INT64, as_rows, read_choice, read_keys
from onnxloom.values import STRING, DType, Tensor

_CAST_DTYPES = {"TO_FLOAT": FLOAT32, "TO_STRING": STRING, "TO_INT64": INT64}
_FEW_ROWS = 16


def zipmap_keys(node: Node) -> Tensor:
    return read_keys(node, "classlabels_strings", "classlabels_int64s")


def vocabulary_of(node: Node) -> Tensor:
    return read_keys(node, "string_vocabulary", "int64_vocabulary")


def cast_map_dtype(node: Node) -> DType:
    return _CAST_DTYPES[read_choice(node, "cast_to", _CAST_DTYPES)]


@kernel_factory("ZipMap", domain=ML)
def zip_map(*, node: Node) -> Kernel:
    keys = zipmap_keys(node).tolist()
    one_row, blank = (1, len(keys)), dict.fromkeys(keys)

    def run(x: Tensor) -> list[dict[Any, Any]]:
        if x.shape == one_row:
            return [dict(zip(keys, x.tolist()[0]))]  # noqa: B905 - the keyword would double the cost
        x = as_rows(x, len(keys))
        if len(x) <= _FEW_ROWS:
            return list(map(dict, map(zip, repeat(keys), x.tolist())))
        # Filling copies of one dict, a column at a time, makes no list per row and never resizes.
        maps = list(map(dict.copy, repeat(blank, len(x))))
        for key, column in zip(keys, x.T, strict=True):
            deque(map(setitem, maps, repeat(key), column.tolist()), maxlen=0)
        return maps

    return run


def _as_tensor(values: list[Any]) -> Tensor:
    return np.array(values, FLOAT32 if not values else STRING if isinstance(values[0], str) else None)


def _blank(rows: int, width: int, dtype: DType, text: str) -> Tensor:
    return np.full(check_tensor_size((rows, width), dtype), text if dtype == STRING else 0, dtype)


@kernel_factory("DictVectorizer", domain=ML)
def dict_vectorizer(*, node: Node) -> Kernel:
    vocabulary = vocabulary_of(node)
    columns = {key: column for column, key in enumerate(vocabulary.tolist())}

    def run(batch: dict[Any, Any] | list[dict[Any, Any]]) -> Tensor:
        maps = batch if isinstance(batch, list) else [batch]
        values = _as_tensor([value for mapping in maps for value in mapping.values()])
        rows = [row for row, mapping in enumerate(maps) for _ in mapping]
        # Unknown keys are ignored, as scikit-learn ignores them: they go to a spare last column.
        result = _blank(len(maps), vocabulary.size + 1, values.dtype, "")
        result[rows, [columns.get(key, -1) for mapping in maps for key in mapping]] = values
        return result[:, :-1]

    return run


@kernel_factory("CastMap", domain=ML)
def cast_map(*, node: Node, max_map: int) -> Kernel:
    dtype, sparse = cast_map_dtype(node), read_choice(node, "map_form", ("DENSE", "SPARSE")) == "SPARSE"
    if sparse and max_map < 1:
        raise ValueError(f"max_map is {max_map}, and must be positive")

    def run(mapping: dict[int, Any]) -> Tensor:
        if not isinstance(mapping, dict):
            raise ValueError("it takes one map")
        ordered = dict(sorted(mapping.items()))
        values = _as_tensor(list(ordered.values()))
        if dtype == STRING and values.dtype != STRING:
            values = np.char.mod("%f", values)
        if not sparse:
            return values.astype(dtype)[None]
        for key in (key for key in ordered if not 0 <= key < max_map):
            raise ValueError(f"the key {quoted(key)} is outside the map's range of 0 to {max_map - 1}")
        row = _blank(1, max_map, dtype, "0")
        row[0, list(ordered)] = values.astype(dtype)
        return row

    return run
