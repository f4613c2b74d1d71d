"""RNN, GRU and LSTM with their usual activations. The inputs' share of every step is one product before the loop."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnxloom.compiler.formulas import Expr, Index
from onnxloom.compiler.lowering.activations import sigmoid
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.control import counted, element_of, in_order, iterate
from onnxloom.compiler.lowering.linalg import matmul
from onnxloom.compiler.lowering.movement import concat
from onnxloom.compiler.lowering.registry import expect, expect_float, expect_shape, lowering, pointwise
from onnxloom.dims import Size

_PASSES = {"forward": (0,), "reverse": (1,), "bidirectional": (0, 1)}


class Pass(NamedTuple):
    """One direction. `r` is transposed, to multiply the hidden state from the right."""

    r: Operand
    bias: Operand
    size: Size

    def gates(self, x: Operand, first: int, count: int = 1) -> Operand:
        return x.view((*x.shape[:-1], count * self.size), lambda at: [*at[:-1], at[-1] + first * self.size])

    def recalled(self, h: Operand, first: int, count: int) -> Operand:
        return pointwise(Expr.__add__, matmul(h, self.gates(self.r, first, count)), self.gates(self.bias, first, count))


# From one step's projected input and the states (hidden first) to the next states.
Cell: TypeAlias = Callable[..., list[Operand]]


def _recur(
    cell: Cell,
    n_gates: int,
    usual: Sequence[str],
    inputs: tuple[Operand, Operand, Operand, Operand | None, Operand | None],
    initial: Sequence[Operand | None],
    *,
    direction: str,
    activations: Sequence[str] = (),
    hidden_size: int | None = None,
    layout: int = 0,
    clip: float | None = None,
    **_other_attributes: Any,
) -> tuple[Operand, ...]:
    x, w, r, bias, lengths = inputs
    builder, passes = x.builder, _PASSES.get(direction, ())
    expect_float(x)
    expect(passes, f"its direction {direction!r} is unknown")
    expect(lengths is None, "its sequences have lengths of their own")
    expect(clip is None and not layout, "it sets clip or layout")
    expect(x.rank == r.rank == 3, "its input or weights are not of rank 3")
    expect(
        [name.lower() for name in activations[: len(usual) * len(passes)]] in ([], [*usual] * len(passes)),
        "its activations are not the usual ones",
    )
    (steps, batch, features), size, count = x.shape, hidden_size or r.shape[-1], len(passes)
    zero = builder.constant(np.zeros((), x.dtype))
    bias = bias or zero.view((count, 2 * n_gates * size), lambda _: ())
    states = [state or zero.view((count, batch, size), lambda _: ()) for state in initial]
    shapes = [(count, n_gates * size, features), (count, n_gates * size, size), (count, 2 * n_gates * size)]
    for operand, shape in zip((w, r, bias, *states), [*shapes, *[(count, batch, size)] * len(states)], strict=True):
        expect_shape(operand, shape, "weight, bias or state")

    def sweep(number: int, backwards: int) -> list[Operand]:
        own_w, own_r, own_bias, *start = (element_of(given, 0, Index(offset=number)) for given in (w, r, bias, *states))
        inward = Pass(own_w.transposed([1, 0]), own_bias, size)
        recurrent = Pass(own_r.transposed([1, 0]), inward.gates(own_bias, n_gates, n_gates), size)
        projected = inward.recalled(x, 0, n_gates)

        def turn(step: Index, current: Sequence[Operand]) -> list[Operand]:
            following = cell(recurrent, element_of(projected, 0, counted(step, steps, backwards)), *current)
            return [*following, following[0]]

        *last, stack = iterate(builder, start, [False] * len(start), steps, turn)
        return [in_order(stack, backwards), *last]

    results = zip(*(sweep(number, backwards) for number, backwards in enumerate(passes)), strict=True)
    return tuple(_stacked(parts, 0 if position else 1) for position, parts in enumerate(results))


def _stacked(parts: Sequence[Operand], axis: int) -> Operand:
    builder, shape = parts[0].builder, parts[0].shape
    return concat(*(builder.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts), axis=axis, builder=builder)


def _tanh(x: Expr) -> Expr:
    return x.apply("tanh")


@lowering("RNN", since=7)
def rnn(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None = None,
    lengths: Operand | None = None,
    initial_h: Operand | None = None,
    **attributes: Any,
) -> tuple[Operand, ...]:
    def cell(p: Pass, projected: Operand, h: Operand) -> list[Operand]:
        return [pointwise(lambda fresh, old: _tanh(fresh + old), projected, p.recalled(h, 0, 1))]

    return _recur(cell, 1, ["tanh"], (x, w, r, bias, lengths), [initial_h], **attributes)


@lowering("GRU", since=7)
def gru(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None = None,
    lengths: Operand | None = None,
    initial_h: Operand | None = None,
    *,
    linear_before_reset: int,
    **attributes: Any,
) -> tuple[Operand, ...]:
    def cell(p: Pass, projected: Operand, h: Operand) -> list[Operand]:
        gates = pointwise(lambda fresh, old: sigmoid(fresh + old), p.gates(projected, 0, 2), p.recalled(h, 0, 2))
        update, reset = p.gates(gates, 0), p.gates(gates, 1)
        if linear_before_reset:
            recalled = pointwise(Expr.__mul__, reset, p.recalled(h, 2, 1))
        else:
            recalled = p.recalled(pointwise(Expr.__mul__, reset, h), 2, 1)
        candidate = pointwise(lambda fresh, old: _tanh(fresh + old), p.gates(projected, 2), recalled)
        return [pointwise(lambda z, new, old: (1 - z) * new + z * old, update, candidate, h)]

    return _recur(cell, 3, ["sigmoid", "tanh"], (x, w, r, bias, lengths), [initial_h], **attributes)


@lowering("LSTM", since=7)
def lstm(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None = None,
    lengths: Operand | None = None,
    initial_h: Operand | None = None,
    initial_c: Operand | None = None,
    peepholes: Operand | None = None,
    *,
    input_forget: int,
    **attributes: Any,
) -> tuple[Operand, ...]:
    def cell(p: Pass, projected: Operand, h: Operand, c: Operand) -> list[Operand]:
        sums = pointwise(Expr.__add__, projected, p.recalled(h, 0, 4))
        write, read, forget, candidate = (p.gates(sums, gate) for gate in range(4))
        c = pointwise(lambda i, f, g, old: sigmoid(f) * old + sigmoid(i) * _tanh(g), write, forget, candidate, c)
        return [pointwise(lambda o, new: sigmoid(o) * _tanh(new), read, c), c]

    expect(peepholes is None and not input_forget, "it has peepholes or couples its gates")
    usual = ["sigmoid", "tanh", "tanh"]
    return _recur(cell, 4, usual, (x, w, r, bias, lengths), [initial_h, initial_c], **attributes)
