"""Sequences, which are lists, and optionals, which are None or the value itself."""

import numpy as np

from onnxloom.kernels.movement import concat, parts_of
from onnxloom.kernels.operands import check_same_dtype, integers
from onnxloom.kernels.registry import kernel
from onnxloom.opset.axes import positive_axis
from onnxloom.values import Tensor, Value, single


@kernel("SequenceEmpty")
def sequence_empty() -> list[Tensor]:
    return []


@kernel("SequenceConstruct")
def sequence_construct(*tensors: Tensor) -> list[Tensor]:
    check_same_dtype(*tensors)
    return list(tensors)


@kernel("SequenceLength")
def sequence_length(sequence: list[Tensor]) -> Tensor:
    return np.array(len(sequence), np.int64)


def _index(position: Tensor | int, length: int, last: int) -> int:
    index = single(position, "position")
    if not -length <= index <= last:
        raise ValueError(f"position {index} is outside a sequence of length {length}")
    return index + length if index < 0 else index


@kernel("SequenceAt")
def sequence_at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_index(position, len(sequence), len(sequence) - 1)]


@kernel("SequenceInsert")
def sequence_insert(sequence: list[Tensor], tensor: Tensor, position: Tensor | None = None) -> list[Tensor]:
    check_same_dtype(*sequence[:1], tensor)
    result = sequence.copy()
    result.insert(len(sequence) if position is None else _index(position, len(sequence), len(sequence)), tensor)
    return result


@kernel("SequenceErase")
def sequence_erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    index = _index(-1 if position is None else position, len(sequence), len(sequence) - 1)
    return sequence[:index] + sequence[index + 1 :]


@kernel("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int) -> list[Tensor]:
    axis = positive_axis(axis, x.ndim)
    if split is not None and split.ndim:
        return parts_of(x, integers(split), axis)
    length = 1 if split is None else single(split, "split")
    if length < 1:
        raise ValueError(f"the parts must have a positive length, not {length}")
    whole, rest = divmod(x.shape[axis], length)
    parts = parts_of(x, [length] * whole + [rest] * bool(rest), axis)
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@kernel("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    if not sequence:
        raise ValueError("the sequence is empty")
    if new_axis:
        axis = positive_axis(axis, sequence[0].ndim + 1)
        sequence = [np.expand_dims(tensor, axis) for tensor in sequence]
    return concat(*sequence, axis=axis)


@kernel("Optional")
def optional(value: Value = None) -> Value:
    return value


@kernel("OptionalHasElement")
def optional_has_element(value: Value = None) -> Tensor:
    return np.array(value is not None)


@kernel("OptionalGetElement")
def optional_get_element(value: Value) -> Value:
    if value is None:
        raise ValueError("the optional is empty")
    return value
