"""Sequences and optionals. A short sequence is followed item by item."""

from collections.abc import Sequence

import numpy as np

from onnxloom.dims import Size
from onnxloom.graph.element_types import dtype_of
from onnxloom.opset.axes import positive_axis
from onnxloom.shapes.context import Context
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import MOST_VALUES, UNKNOWN, OnnxKind, ShapeResult
from onnxloom.values import ValueType


def _element(sequence: ShapeResult) -> ShapeResult:
    return sequence.element or ShapeResult.tensor(None)


def _index(sequence: ShapeResult, position: Size | None, context: Context, spare: int = 0) -> int | None:
    """The place in `sequence.items`, if both are known. With a `spare` place, the end is a position too."""
    if position is None or sequence.length is None:
        return None
    context.at_most(-sequence.length, position)
    context.at_most(position + 1 - spare, sequence.length)
    if sequence.items is None or not isinstance(position, int):
        return None
    return position + len(sequence.items) if position < 0 else position


@rule("SequenceEmpty")
def sequence_empty(*, dtype: int | None) -> ShapeResult:
    return ShapeResult.sequence_of([], np.dtype(np.float32) if dtype is None else dtype_of(dtype))


@rule("SequenceConstruct")
def sequence_construct(*tensors: ShapeResult) -> ShapeResult:
    return ShapeResult.sequence_of(tensors)


@rule("SequenceLength")
def sequence_length(sequence: ShapeResult) -> ShapeResult:
    return ShapeResult.tensor(np.int64, ()).with_values([sequence.length])


@rule("SequenceAt")
def sequence_at(sequence: ShapeResult, position: ShapeResult, *, context: Context) -> ShapeResult:
    index = _index(sequence, position.scalar, context)
    return _element(sequence) if index is None or sequence.items is None else sequence.items[index]


@rule("SequenceInsert")
def sequence_insert(
    sequence: ShapeResult, tensor: ShapeResult, position: ShapeResult | None = None, *, context: Context
) -> ShapeResult:
    index = _index(sequence, position.scalar if position else sequence.length, context, spare=1)
    if index is not None and sequence.items is not None:
        return ShapeResult.sequence_of([*sequence.items[:index], tensor, *sequence.items[index:]])
    element = tensor if sequence.length == 0 else tensor.either(sequence.element or tensor.like(None))
    return ShapeResult.sequence(element, None if sequence.length is None else sequence.length + 1)


@rule("SequenceErase")
def sequence_erase(sequence: ShapeResult, position: ShapeResult | None = None, *, context: Context) -> ShapeResult:
    index = _index(sequence, position.scalar if position else -1, context)
    if index is not None and sequence.items is not None:
        return ShapeResult.sequence_of(sequence.items[:index] + sequence.items[index + 1 :], sequence.dtype)
    return ShapeResult.sequence(sequence.element, None if sequence.length is None else sequence.length - 1)


@rule("SplitToSequence")
def split_to_sequence(
    x: ShapeResult, split: ShapeResult | None = None, *, axis: int, keepdims: int, context: Context
) -> ShapeResult:
    if x.shape is None:
        return ShapeResult.sequence(x.like(None))
    axis = positive_axis(axis, x.rank)
    total = x.dims[axis]

    def part(size: Size | None) -> ShapeResult:
        return x.like((*x.dims[:axis], *([size] if split or keepdims else []), *x.dims[axis + 1 :]))

    if split and split.shape != ():
        if not split.is_small:
            return ShapeResult.sequence(part(None), split.shape[0] if split.shape else None)
        sizes = split.entries
        if None not in sizes:
            context.equal(total, sum(size or 0 for size in sizes))
        return ShapeResult.sequence_of([part(size) for size in sizes], x.dtype)
    step = split.scalar if split else 1
    if not isinstance(step, int):
        return ShapeResult.sequence(part(None))
    if step < 1:
        raise ValueError(f"the parts must have a positive length, not {step}")
    count = (total + step - 1) // step
    if isinstance(total, int) and 0 < total <= step * MOST_VALUES:
        return ShapeResult.sequence_of([part(min(step, total - start)) for start in range(0, total, step)])
    return ShapeResult.sequence(part(step if total % step == 0 else None), count)


@rule("ConcatFromSequence")
def concat_from_sequence(sequence: ShapeResult, *, axis: int, new_axis: int, context: Context) -> ShapeResult:
    if sequence.length is not None:
        context.at_most(1, sequence.length)
    shapes = [item.shape for item in sequence.items or [_element(sequence)]]
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return ShapeResult.tensor(sequence.dtype)
    axis = positive_axis(axis, len(known[0]) + bool(new_axis))
    if new_axis:
        known = [(*shape[:axis], 1, *shape[axis:]) for shape in known]
    others = context.equal_shapes(*(shape[:axis] + shape[axis + 1 :] for shape in known))
    joined = _joined_size(sequence, [shape[axis] for shape in known])
    return ShapeResult.tensor(sequence.dtype, (*others[:axis], joined, *others[axis:]))


def _joined_size(sequence: ShapeResult, sizes: Sequence[Size]) -> Size | None:
    if UNKNOWN in sizes or sequence.length is None:
        return None
    return sum(sizes) if sequence.items else sizes[0] * sequence.length


@rule("Optional")
def optional(value: ShapeResult | None = None, *, type: ValueType | None) -> ShapeResult:
    if value is None:
        return ShapeResult.optional(ShapeResult.from_type(type) if type else None, present=False)
    return value if value.kind is OnnxKind.OPTIONAL else ShapeResult.optional(value, _is_present(value))


def _is_present(value: ShapeResult) -> bool | None:
    return value.present if value.kind in (OnnxKind.OPTIONAL, OnnxKind.UNKNOWN) else True


@rule("OptionalHasElement")
def optional_has_element(value: ShapeResult | None = None) -> ShapeResult:
    return ShapeResult.tensor(bool, ()).with_values([_is_present(value) if value else False])


@rule("OptionalGetElement")
def optional_get_element(value: ShapeResult) -> ShapeResult:
    return (value.element or ShapeResult()) if value.kind is OnnxKind.OPTIONAL else value
