"""The gradient of a sequence is a sequence of the same length."""

import numpy as np

from onnxloom.composites.values import Var, where, zeros_like
from onnxloom.gradients.registry import Gradients, rule


def _from_front(position: Var | None, length: Var) -> Var:
    """An index into a sequence of `length`; by default, the last."""
    if position is None:
        return length - 1
    position = position.cast(np.int64)
    return where(position < 0, position + length, position)


@rule("SequenceConstruct")
def sequence_construct(g: Var, y: Var, *tensors: Var) -> Gradients:
    return [g.op("SequenceAt", g.tape.constant(index, np.int64)) for index in range(len(tensors))]


@rule("SequenceAt")
def sequence_at(g: Var, y: Var, sequence: Var, position: Var) -> Var:
    index = _from_front(position, sequence.op("SequenceLength"))
    return zeros_like(sequence).op("SequenceErase", index).op("SequenceInsert", g, index)


@rule("SequenceInsert")
def sequence_insert(g: Var, y: Var, sequence: Var, tensor: Var, position: Var | None = None) -> Gradients:
    # The length comes from the gradient, so that a Loop which appends need not keep each stage of its list.
    index = _from_front(position, g.op("SequenceLength") - 1) if position else g.tape.constant(-1, np.int64)
    return g.op("SequenceErase", index), g.op("SequenceAt", index)


@rule("SequenceErase")
def sequence_erase(g: Var, y: Var, sequence: Var, position: Var | None = None) -> Var:
    index = _from_front(position, sequence.op("SequenceLength"))
    return g.op("SequenceInsert", zeros_like(sequence.op("SequenceAt", index)), index)


@rule("SplitToSequence")
def split_to_sequence(g: Var, y: Var, x: Var, split: Var | None = None, *, axis: int, keepdims: int) -> Var:
    return g.op("ConcatFromSequence", axis=axis, new_axis=split is None and not keepdims)


@rule("ConcatFromSequence")
def concat_from_sequence(g: Var, y: Var, sequence: Var, *, axis: int, new_axis: int) -> Var:
    if new_axis:
        return g.op("SplitToSequence", axis=axis, keepdims=0)
    lengths = g.tape.map_sequences(lambda part: part.sizes([axis]), sequence)
    return g.op("SplitToSequence", lengths.op("ConcatFromSequence", axis=0), axis=axis)
