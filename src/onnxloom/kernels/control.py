"""If, Loop, Scan and SequenceMap. Their graph attributes arrive as callable bodies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.kernels.bodies import Body
from onnxloom.kernels.operands import zero_of
from onnxloom.kernels.registry import kernel
from onnxloom.limits import check_tensor_size
from onnxloom.opset.axes import positive_axis
from onnxloom.values import Tensor, TensorType, Value, single, type_of

_TRUE = np.array(True)
_TRUE.flags.writeable = False


@kernel("If")
def if_(condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if single(condition, "condition") else else_branch)())


@kernel("Loop")
def loop(count: Tensor | None = None, condition: Tensor | None = None, *states: Value, body: Body) -> tuple[Any, ...]:
    limit = np.inf if count is None else single(count, "trip count")
    going = _TRUE if condition is None else condition
    turns: list[list[Value]] = []
    carried, turn = list(states), 0
    # With no condition given, the specification ignores the one that the body computes.
    while turn < limit and (condition is None or single(going, "condition")):
        going, *results = body(np.array(turn, np.int64), going, *carried)
        carried, turn = results[: len(states)], turn + 1
        if len(results) > len(states):
            turns.append(results[len(states) :])
            for first, latest in zip(turns[0], turns[-1], strict=True):
                if latest.shape != first.shape:
                    raise _changed_shape(first.shape, latest.shape)
    if turn == 0:
        types = [TensorType(np.dtype(np.int64), ()), *map(type_of, (going, *states))]
        return (*states, *body.empty_stacks(types, 1 + len(states)))
    return (*carried, *(np.stack(column) for column in zip(*turns, strict=True)))


def _changed_shape(before: tuple[int, ...], after: tuple[int, ...]) -> ValueError:
    return ValueError(f"a scanned output changes shape from {list(before)} to {list(after)}")


@kernel("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None,
    scan_input_directions: Sequence[int] | None,
    scan_output_axes: Sequence[int] | None,
    scan_output_directions: Sequence[int] | None,
) -> tuple[Value, ...]:
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    scanned = tuple(
        np.moveaxis(tensor, positive_axis(axis, tensor.ndim), 0)[:: -1 if backwards else 1]
        for tensor, axis, backwards in _with_settings(scanned, scan_input_axes, scan_input_directions)
    )
    final, stacks = _scan_first_axis(body, states, scanned)
    placed = (
        np.moveaxis(stack[:: -1 if backwards else 1], 0, positive_axis(axis, stack.ndim))
        for stack, axis, backwards in _with_settings(stacks, scan_output_axes, scan_output_directions)
    )
    return (*final, *placed)


def _with_settings(tensors: Sequence[Tensor], *settings: Sequence[int] | None) -> list[tuple[Tensor, int, int]]:
    axes, directions = (setting or [0] * len(tensors) for setting in settings)
    if not len(axes) == len(directions) == len(tensors):
        raise ValueError(f"{len(tensors)} scanned values have {len(axes)} axes and {len(directions)} directions")
    return list(zip(tensors, axes, directions, strict=True))


def _scan_first_axis(
    body: Body, states: Sequence[Tensor], scanned: Sequence[Tensor]
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    length, kept = len(scanned[0]), len(states)
    if any(len(tensor) != length for tensor in scanned):
        raise ValueError(f"the scanned inputs have different lengths: {[len(tensor) for tensor in scanned]}")
    if length == 0:
        elements = (TensorType(tensor.dtype, tensor.shape[1:]) for tensor in scanned)
        return states, body.empty_stacks([*map(type_of, states), *elements], kept)
    stacks: list[Tensor] = []
    for step in range(length):
        results = body(*states, *(tensor[step, ...] for tensor in scanned))
        states = results[:kept]
        if step == 0:
            stacks = [
                np.empty_like(first, order="C", shape=check_tensor_size((length, *first.shape), first.dtype))
                for first in results[kept:]
            ]
        for stack, result in zip(stacks, results[kept:], strict=True):
            if result.shape != stack.shape[1:]:
                raise _changed_shape(stack.shape[1:], result.shape)
            stack[step, ...] = result
    return states, stacks


@kernel("Scan", since=8)
def batched_scan(
    lengths: Tensor | None, *inputs: Tensor, body: Body, num_scan_inputs: int, directions: Sequence[int] | None
) -> tuple[Value, ...]:
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    if any(tensor.ndim < 2 or tensor.shape[1] != scanned[0].shape[1] for tensor in scanned):
        raise ValueError("the scanned inputs must have a batch axis, then a sequence axis of one length")
    batch, longest = scanned[0].shape[:2]
    lengths = np.full(batch, longest) if lengths is None else lengths
    if lengths.shape != (batch,) or (lengths < 0).any() or (lengths > longest).any():
        raise ValueError(f"sequence_lens must hold {batch} lengths from 0 to {longest}")
    if any(len(tensor) != batch for tensor in inputs):
        raise ValueError(f"the inputs have different batch sizes: {[len(tensor) for tensor in inputs]}")
    if batch == 0:
        types = [TensorType(t.dtype, t.shape[1:]) for t in states] + [TensorType(t.dtype, t.shape[2:]) for t in scanned]
        return (*states, *(s.reshape(0, longest, *s.shape[1:]) for s in body.empty_stacks(types, len(states))))
    rows = []
    for row, length in enumerate(lengths.tolist()):
        pieces = [t[row, :length][:: -1 if back else 1] for t, _, back in _with_settings(scanned, None, directions)]
        final, stacks = _scan_first_axis(body, [state[row, ...] for state in states], pieces)
        rows.append([*final, *(_padded(stack, longest) for stack in stacks)])
    return tuple(np.stack(column) for column in zip(*rows, strict=True))


def _padded(stack: Tensor, length: int) -> Tensor:
    padded = np.full_like(stack, zero_of(stack.dtype), order="C", shape=(length, *stack.shape[1:]))
    padded[: len(stack)] = stack
    return padded


@kernel("SequenceMap")
def sequence_map(first: list[Value], *others: Value, body: Body, n_outputs: int) -> tuple[list[Value], ...]:
    if any(isinstance(other, list) and len(other) != len(first) for other in others):
        raise ValueError("the sequences have different lengths")
    rows = [body(item, *(o[i] if isinstance(o, list) else o for o in others)) for i, item in enumerate(first)]
    return tuple([row[column] for row in rows] for column in range(n_outputs))
