"""RNN, GRU and LSTM, each restated as one Scan for each direction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxloom.composites.activations import Activation, named_activation
from onnxloom.composites.integer_products import dynamic_quantize_matmul
from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.values import Var, arange, at_most, concat, where
from onnxloom.graph.model import MICROSOFT

# From one step's projected input and the states (hidden first) to the next states. The first operand of each
# operation comes from these, which puts the operation in the Scan's body.
Cell: TypeAlias = Callable[..., Sequence[Var]]
# Multiplies a value by the weights of the direction with this number.
Product: TypeAlias = Callable[[Var, int], Var]
# The input, its product with the weights, the recurrent weights, the bias and the lengths.
_Inputs: TypeAlias = tuple[Var, Product, Var, Var | None, Var | None]

# The first schema of GRU misspells its default.
_PASSES = {"forward": (False,), "foward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class _Pass:
    """The parameters of one direction."""

    number: int
    input_bias: Var
    hidden_bias: Var
    activations: Sequence[Activation]
    limit: float | None

    def activate(self, which: int, x: Var) -> Var:
        return self.activations[which](x if self.limit is None else x.op("Clip", -self.limit, self.limit))


def _product_with(weights: Var) -> Product:
    return lambda x, number: x @ weights.take(number).swap()


def _recur(
    make_cell: Callable[[_Pass], tuple[Var, Cell]],
    usual_activations: tuple[str, ...],
    inputs: _Inputs,
    initial: Sequence[Var | None],
    *,
    direction: str,
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    **_other_attributes: Any,
) -> Outputs:
    """All the hidden states, then the last value of each state. `make_cell` also gives the projection's bias.

    Of the recurrent weights, only the shape is used.
    """
    x, project, r, bias, lengths = inputs
    passes, each = _PASSES.get(direction, ()), len(usual_activations)
    supplies = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    chain = [named_activation(name, supplies) for name in activations or usual_activations * len(passes)]
    if not passes or len(chain) < each * len(passes):
        raise ValueError(f"the direction {direction!r} does not go with {len(chain)} activations")
    x = x.transpose(1, 0, 2) if layout else x
    zeros = x.like(0).op("Expand", concat([x.sizes([1]), r.sizes([2])]))
    running = lengths and arange(x.size(0)).unsqueeze(1, 2) < at_most(lengths.cast("int64"), x.size(0)).unsqueeze(1)
    results = []
    for number, backwards in enumerate(passes):
        biases = bias.take(number).split(2, 0) if bias else [x.like(0).op("Expand", r.sizes([1]))] * 2
        offset, cell = make_cell(_Pass(number, biases[0], biases[1], chain[number * each :], clip))
        states = [state.take(number, axis=layout).shaped_as(zeros) if state else zeros for state in initial]
        *states, y = _scan(cell, project(x, number) + offset, states, running, backwards)
        if lengths:  # An empty sequence has no last output.
            states = [where(lengths.unsqueeze(1) > 0, state, 0) for state in states]
        results.append([y.unsqueeze(1), *(state.unsqueeze(layout) for state in states)])
    outputs, *last = zip(*results, strict=True)
    y = concat(outputs, 1)
    return y.transpose(2, 0, 1, 3) if layout else y, *(concat(parts, layout) for parts in last)


def _scan(cell: Cell, projected: Var, initial: Sequence[Var], running: Var | None, backwards: bool) -> list[Var]:
    """The last states, then every hidden state. Where it is not `running`, a row holds its states and gives zeros."""
    tape, scanned = projected.tape, [projected, running] if running else [projected]
    body = tape.subgraph()
    states = [body.input(state, state.shape) for state in initial]
    rows = [body.input(sequence, sequence.shape[1:]) for sequence in scanned]
    following = [new.shaped_as(old) for new, old in zip(cell(rows[0], *states), states, strict=True)]
    output = following[0]
    if running:
        output = where(rows[1], output, 0)
        following = [where(rows[1], new, old) for new, old in zip(following, states, strict=True)]
    return tape.emit(
        "Scan",
        [*initial, *scanned],
        len(states) + 1,
        body=body.body([*states, *rows], [*following, output]),
        num_scan_inputs=len(scanned),
        scan_input_directions=[backwards] * len(scanned),
        scan_output_directions=[backwards],
    )


@composite("RNN")
def rnn(
    x: Var, w: Var, r: Var, bias: Var | None = None, lengths: Var | None = None, h0: Var | None = None, **settings: Any
) -> Outputs:
    def make_cell(p: _Pass) -> tuple[Var, Cell]:
        return p.input_bias + p.hidden_bias, lambda projected, h: [
            p.activate(0, projected + h @ r.take(p.number).swap())
        ]

    return _recur(make_cell, ("Tanh",), (x, _product_with(w), r, bias, lengths), [h0], **settings)


@composite("GRU")
def gru(
    x: Var,
    w: Var,
    r: Var,
    bias: Var | None = None,
    lengths: Var | None = None,
    h0: Var | None = None,
    *,
    linear_before_reset: int = 0,
    **settings: Any,
) -> Outputs:
    def make_cell(p: _Pass) -> tuple[Var, Cell]:
        (update_r, reset_r, candidate_r), biases = r.take(p.number).swap().split(3, 1), p.hidden_bias.split(3, 0)

        def cell(projected: Var, h: Var) -> Sequence[Var]:
            update, reset, candidate = projected.split(3, 1)
            update = p.activate(0, update + h @ update_r + biases[0])
            reset = p.activate(0, reset + h @ reset_r + biases[1])
            if linear_before_reset:
                recalled = reset * (h @ candidate_r + biases[2])
            else:
                recalled = (reset * h) @ candidate_r + biases[2]
            return [(1 - update) * p.activate(1, candidate + recalled) + update * h]

        return p.input_bias, cell

    return _recur(make_cell, ("Sigmoid", "Tanh"), (x, _product_with(w), r, bias, lengths), [h0], **settings)


@composite("LSTM")
def lstm(
    x: Var,
    w: Var,
    r: Var,
    bias: Var | None = None,
    lengths: Var | None = None,
    h0: Var | None = None,
    c0: Var | None = None,
    peepholes: Var | None = None,
    **settings: Any,
) -> Outputs:
    return _lstm((x, _product_with(w), r, bias, lengths), _product_with(r), [h0, c0], peepholes, **settings)


@composite("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantized_lstm(
    x: Var,
    w: Var,
    r: Var,
    bias: Var | None,
    lengths: Var | None,
    h0: Var | None,
    c0: Var | None,
    peepholes: Var | None,
    w_scale: Var,
    w_zero: Var,
    r_scale: Var,
    r_zero: Var,
    **settings: Any,
) -> Outputs:
    """Its weights are stored transposed. The whole input is quantized at once, and the hidden state at each step."""

    def product_with(*weights: Var) -> Product:
        return lambda value, number: dynamic_quantize_matmul(value, *(part.take(number) for part in weights))

    inputs = x, product_with(w, w_scale, w_zero), r.swap(), bias, lengths
    return _lstm(inputs, product_with(r, r_scale, r_zero), [h0, c0], peepholes, **settings)


def _lstm(
    inputs: _Inputs,
    recall: Product,
    initial: Sequence[Var | None],
    peepholes: Var | None,
    *,
    input_forget: int,
    **settings: Any,
) -> Outputs:
    def make_cell(p: _Pass) -> tuple[Var, Cell]:
        peep = peepholes.take(p.number).split(3, 0) if peepholes else None

        def cell(projected: Var, h: Var, c: Var) -> Sequence[Var]:
            write, read, forget, candidate = (projected + recall(h, p.number)).split(4, 1)
            if peep:
                write, forget = write + c * peep[0], forget + c * peep[2]
            write = p.activate(0, write)
            c = (1 - write if input_forget else p.activate(0, forget)) * c + write * p.activate(1, candidate)
            return p.activate(0, read + c * peep[1] if peep else read) * p.activations[2](c), c

        return p.input_bias + p.hidden_bias, cell

    return _recur(make_cell, ("Sigmoid", "Tanh", "Tanh"), inputs, initial, **settings)
