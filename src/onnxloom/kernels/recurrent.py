"""RNN, GRU and LSTM. The inputs' share of every step is one matrix product, made before the loop over time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnxloom.kernels.linalg import wide_product
from onnxloom.kernels.named_activations import Activation, named_activation
from onnxloom.kernels.operands import chosen
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widened
from onnxloom.values import Tensor

# From one step's projected input and the states (hidden first) to the next states.
Cell: TypeAlias = Callable[..., tuple[Tensor, ...]]

# Whether each pass runs backwards. The first GRU schema misspells its default.
_PASSES = {"forward": (False,), "foward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class Pass(NamedTuple):
    """The parameters of one direction. `r` is transposed, to multiply the hidden state from the right."""

    number: int
    r: Tensor
    input_bias: Tensor
    hidden_bias: Tensor
    activations: Sequence[Activation]
    clipped: Activation


def _check_shape(role: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{role} must have shape {list(shape)}, not {list(tensor.shape)}")


def _recur(
    make_cell: Callable[[Pass], tuple[Tensor, Cell]],
    gates: int,
    usual_activations: tuple[str, ...],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    *,
    direction: str,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
    **_other_attributes: Any,
) -> tuple[Tensor, ...]:
    """All the hidden states, then the last value of each state. `make_cell` also gives the projection's bias."""
    x, w, r, bias, lengths = inputs
    if x.ndim != 3 or r.ndim != 3:
        raise ValueError("X and R must have rank 3")
    x = x.swapaxes(0, 1) if layout else x
    passes = chosen(_PASSES, direction, "direction")
    (steps, batch, features), count, hidden = x.shape, len(passes), hidden_size or r.shape[2]
    _check_shape("W", w, count, gates * hidden, features)
    _check_shape("R", r, count, gates * hidden, hidden)
    _check_shape("B", bias, count, 2 * gates * hidden)
    _check_shape("sequence_lens", lengths, batch)
    for state in initial:
        _check_shape("an initial state", state, *((batch, count) if layout else (count, batch)), hidden)
    if lengths is not None and ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"sequence_lens must lie between 0 and {steps}")
    supplies = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    chain = [named_activation(name, supplies) for name in activations or usual_activations * count]
    each = len(usual_activations)
    if len(chain) < each * count:
        raise ValueError(f"it needs {each * count} activations, and has {len(chain)}")
    biases = (np.zeros_like(x, shape=2 * count * gates * hidden) if bias is None else bias).reshape(
        count, 2, gates * hidden
    )
    zeros = np.zeros_like(x, shape=(count, batch, hidden))
    states = np.stack([zeros if state is None else state.swapaxes(0, 1) if layout else state for state in initial])
    y = np.empty_like(x, order="C", shape=(steps, count, batch, hidden))
    for number, backwards in enumerate(passes):
        own = chain[number * each : (number + 1) * each]
        offset, cell = make_cell(Pass(number, r[number].T, biases[number, 0], biases[number, 1], own, _clipping(clip)))
        projected = wide_product(x, w[number].T)
        projected += offset
        states[:, number] = np.stack(
            _sweep(cell, projected, tuple(states[:, number]), lengths, backwards, y[:, number])
        )
    return (y.transpose(2, 0, 1, 3), *states.swapaxes(1, 2)) if layout else (y, *states)


def _clipping(limit: float | None) -> Activation:
    return (lambda x: x) if limit is None else (lambda x: np.clip(x, -limit, limit))


def _sweep(
    cell: Cell, projected: Tensor, states: tuple[Tensor, ...], lengths: Tensor | None, backwards: bool, y: Tensor
) -> tuple[Tensor, ...]:
    """Fills `y`, and gives the last states. Past its length, a sequence holds its states and gives zeros."""
    shortest = len(y) if lengths is None or not lengths.size else int(lengths.min())
    for step in range(len(y))[:: -1 if backwards else 1]:
        following = cell(projected[step], *states)
        if lengths is None or step < shortest:
            states, y[step] = following, following[0]
        else:
            running = (step < lengths)[:, None]
            states = tuple(np.where(running, new, old) for new, old in zip(following, states, strict=True))
            y[step] = np.where(running, states[0], 0)
    if lengths is not None and shortest == 0:  # An empty sequence has no last output.
        return tuple(np.where(lengths[:, None] > 0, state, 0) for state in states)
    return states


@kernel("RNN")
@widened
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def make_cell(p: Pass) -> tuple[Tensor, Cell]:
        return p.input_bias + p.hidden_bias, lambda projected, h: (p.activations[0](p.clipped(projected + h @ p.r)),)

    return _recur(make_cell, 1, ("tanh",), (x, w, r, bias, lengths), [initial_h], **attributes)


@kernel("GRU")
@widened
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def make_cell(p: Pass) -> tuple[Tensor, Cell]:
        (f, g), size = p.activations, len(p.r)
        gate_r, candidate_r, candidate_bias = p.r[:, : 2 * size], p.r[:, 2 * size :], p.hidden_bias[2 * size :]

        def cell(projected: Tensor, h: Tensor) -> tuple[Tensor, ...]:
            gates = f(p.clipped(projected[:, : 2 * size] + h @ gate_r))
            update, reset = gates[:, :size], gates[:, size:]
            if linear_before_reset:
                recalled = reset * (h @ candidate_r + candidate_bias)
            else:
                recalled = (reset * h) @ candidate_r + candidate_bias
            return ((1 - update) * g(p.clipped(projected[:, 2 * size :] + recalled)) + update * h,)

        offset = p.input_bias.copy()
        offset[: 2 * size] += p.hidden_bias[: 2 * size]
        return offset, cell

    return _recur(make_cell, 3, ("sigmoid", "tanh"), (x, w, r, bias, lengths), [initial_h], **attributes)


@kernel("LSTM")
@widened
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def make_cell(p: Pass) -> tuple[Tensor, Cell]:
        (f, g, squash), size = p.activations, len(p.r)
        _check_shape("P", peepholes, len(r), 3 * size)
        peep = None if peepholes is None else peepholes[p.number].reshape(3, size)

        def cell(projected: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
            write, read, forget, candidate = (projected + h @ p.r).reshape(len(h), 4, size).swapaxes(0, 1)
            if peep is not None:
                write, forget = write + peep[0] * c, forget + peep[2] * c
            write = f(p.clipped(write))
            c = (1 - write if input_forget else f(p.clipped(forget))) * c + write * g(p.clipped(candidate))
            return f(p.clipped(read if peep is None else read + peep[1] * c)) * squash(c), c

        return p.input_bias + p.hidden_bias, cell

    usual = ("sigmoid", "tanh", "tanh")
    return _recur(make_cell, 4, usual, (x, w, r, bias, lengths), [initial_h, initial_c], **attributes)
