"""Reading and checking what a kernel is given."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from onnxloom.errors import listed, quoted
from onnxloom.values import STRING, DType, Tensor, dtype_name

T = TypeVar("T")
# An input in newer opsets, and an attribute in older ones.
Integers: TypeAlias = Tensor | Sequence[int] | None


def integers(values: Integers) -> tuple[int, ...]:
    if values is None or isinstance(values, Sequence):
        return tuple(values or ())
    if values.dtype.kind not in "iu" and values.size:
        raise ValueError(f"sizes, axes and positions must be integers, not {dtype_name(values.dtype)}")
    return tuple(values.ravel().tolist())


def chosen(options: Mapping[str, T], name: str, role: str) -> T:
    if name not in options:
        raise ValueError(f"the {role} {quoted(name)} is not one of {listed(options, most=30)}")
    return options[name]


def check_same_dtype(first: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.dtype != first.dtype:
            raise ValueError(f"the element types {dtype_name(first.dtype)} and {dtype_name(other.dtype)} differ")


def check_broadcasts_to(tensor: Tensor, shape: tuple[int, ...], role: str) -> None:
    aligned = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size not in (1, target) for size, target in aligned):
        raise ValueError(f"the {role} of shape {list(tensor.shape)} does not broadcast to {list(shape)}")


def zero_of(dtype: DType) -> Any:
    return "" if dtype == STRING else 0
