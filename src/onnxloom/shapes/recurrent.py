"""RNN, GRU and LSTM."""

from onnxloom.shapes.context import Context
from onnxloom.shapes.layout import dims_of, require_shape
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@rule(*_GATES)
def recurrent(
    x: ShapeResult,
    w: ShapeResult,
    r: ShapeResult,
    bias: ShapeResult | None = None,
    lengths: ShapeResult | None = None,
    initial_h: ShapeResult | None = None,
    initial_c: ShapeResult | None = None,
    peepholes: ShapeResult | None = None,
    *,
    direction: str,
    hidden_size: int | None,
    layout: int = 0,
    context: Context,
) -> tuple[ShapeResult, ...]:
    steps, batch, features = dims_of(x, 3)
    steps, batch = (batch, steps) if layout else (steps, batch)
    passes, hidden = 2 if direction == "bidirectional" else 1, hidden_size or dims_of(r, 3)[2]
    rows = _GATES[context.node.op_type] * hidden
    state = (batch, passes, hidden) if layout else (passes, batch, hidden)
    require_shape(context, w, passes, rows, features)
    require_shape(context, r, passes, rows, hidden)
    require_shape(context, bias, passes, 2 * rows)
    require_shape(context, lengths, batch)
    require_shape(context, initial_h, *state)
    require_shape(context, initial_c, *state)
    require_shape(context, peepholes, passes, 3 * hidden)
    return x.like((batch, steps, passes, hidden) if layout else (steps, *state)), x.like(state), x.like(state)
