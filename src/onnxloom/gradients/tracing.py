"""The gradient of any operator that only copies elements from place to place."""

from collections.abc import Sequence

from onnxloom.composites.values import Var, add_at, arange
from onnxloom.gradients.registry import Gradients, SweepStep


def trace_elements(step: SweepStep, data: Sequence[int] = (0,)) -> Gradients:
    """Runs the node on the positions of the elements of its inputs `data`, and sends each gradient where they say."""
    tape, inputs = step.tape, step.inputs
    traced, counts, end = list(inputs), [], tape.constant(0, "int64")
    for position in data:
        counts.append(count := inputs[position].count())
        traced[position] = (arange(count) + end).reshape_like(inputs[position])
        end = end + count
    origins = tape.emit(step.node.op_type, traced, **step.node.attributes)[0]
    flat = add_at(step.seed(), origins, end)
    pieces = flat.multi_op("Split", len(data), tape.vector(*(c.unsqueeze(0) for c in counts))) if data[1:] else [flat]
    gradients: list[Var | None] = [None] * (max(data) + 1)
    for position, piece in zip(data, pieces, strict=True):
        gradients[position] = piece.reshape_like(inputs[position])
    return gradients
