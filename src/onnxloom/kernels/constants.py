"""Operators that only hand a value on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxloom.graph.builder import frozen
from onnxloom.graph.model import SparseTensor
from onnxloom.kernels.registry import kernel, kernel_factory
from onnxloom.values import STRING, DType, Tensor, Value

_LITERAL_DTYPES: dict[str, DType] = {"float": np.dtype(np.float32), "int": np.dtype(np.int64), "string": STRING}


@kernel("Identity")
def identity(x: Value) -> Value:
    return x


@kernel_factory("Constant")
def constant(**attributes: Any) -> Callable[[], Tensor]:
    attributes = {name: value for name, value in attributes.items() if not name.startswith("__")}
    if len(attributes) != 1:
        raise ValueError(f"it needs exactly one value attribute, and has {len(attributes)}")
    ((name, value),) = attributes.items()
    if isinstance(value, SparseTensor):
        tensor = value.dense()
    else:
        tensor = frozen(value, _LITERAL_DTYPES.get(name.removeprefix("value_").removesuffix("s")))
    return lambda: tensor
