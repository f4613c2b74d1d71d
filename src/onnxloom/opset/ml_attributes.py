"""Reading the tables that ai.onnx.ml nodes hold in their attributes. Faults are ValueErrors."""

from collections.abc import Collection
from typing import Any

import numpy as np

from onnxloom.errors import listed, quoted
from onnxloom.graph.model import Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.values import STRING, DType, Tensor

FLOAT32, FLOAT64, INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)


def stored_name(node: Node, name: str) -> str:
    """The attribute that holds the list `name`: its `_as_tensor` twin, if the node has that."""
    twin = f"{name}_as_tensor"
    if twin not in node.attributes:
        return name
    if name in node.attributes and len(node.attributes[name].value):
        raise ValueError(f"it has both {name} and {twin}")
    return twin


def read_list(node: Node, name: str, dtype: DType) -> Tensor:
    """A list or tensor attribute as a flat array, empty if the node lacks it."""
    attribute = node.attributes.get(stored_name(node, name))
    return np.asarray(() if attribute is None else attribute.value, dtype).reshape(-1)


def read_choice(node: Node, name: str, choices: Collection[str]) -> str:
    """A string attribute that names one of `choices`, or an integer one that counts into them."""
    value = attribute_value(node, name)
    if isinstance(value, int) and 0 <= value < len(choices):
        return list(choices)[value]
    if value not in choices:
        raise ValueError(f"its {name} is {quoted(value)}, and must be one of {listed(choices, len(choices))}")
    return value


def read_keys(node: Node, strings: str, integers: str) -> Tensor:
    """The one of two alternative lists, such as class labels, that the node has."""
    texts, numbers = read_list(node, strings, STRING), read_list(node, integers, INT64)
    if bool(texts.size) == bool(numbers.size):
        raise ValueError(f"it needs exactly one of {strings} and {integers}")
    return texts if texts.size else numbers


def class_labels_of(node: Node) -> tuple[int | str, ...]:
    """Those of a classifier or a ZipMap, under whichever name its operator has for them."""
    names = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
    return next((found for name in names if (found := attribute_value(node, name))), ())


def check_lengths(**lists: Any) -> None:
    (first, expected), *rest = ((name, len(values)) for name, values in lists.items())
    for name, length in rest:
        if length != expected:
            raise ValueError(f"{name} has {length} entries, and {first} has {expected}")


def check_range(name: str, values: Tensor, stop: int, noun: str) -> None:
    """Each of `values` must index a list of `stop` things, called `noun`."""
    if values.size and (values.min() < 0 or values.max() >= stop):
        bad = values[(values < 0) | (values >= stop)][0]
        raise ValueError(f"{name} holds {bad}, " + ("which is negative" if bad < 0 else f"and there are {stop} {noun}"))


def score_dtype(node: Node) -> DType:
    """The type of an output that the schema gives as float32."""
    return FLOAT64 if node.double_outputs else FLOAT32


def working_dtype(node: Node, given: DType | None) -> DType:
    """The type to compute in: float64 if the input or the output is."""
    return FLOAT64 if given == FLOAT64 else score_dtype(node)


def as_rows(x: Tensor, width: int | None = None) -> Tensor:
    """`x` as a matrix of `width` columns. A vector is one row."""
    if x.ndim not in (1, 2) or x.dtype == STRING:
        raise ValueError("it takes a matrix of numbers, or one row of them")
    if width is not None and x.shape[-1] != width:
        raise ValueError(f"it takes {width} features, and the input has {x.shape[-1]} columns")
    return x if x.ndim == 2 else x[None]
