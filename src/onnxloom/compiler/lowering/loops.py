"""Scan and Loop. Independent turns become whole-array work, and a recurrence becomes a While."""

from collections.abc import Sequence

import numpy as np

from onnxloom.compiler.formulas import Index, UnsupportedError, index_value
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.measuring import as_number, measured
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.recurrences import Recurrence, Turn, lower_recurrence
from onnxloom.compiler.lowering.registry import LowerBody, axis_in, expect, lowering, replaced, validating
from onnxloom.compiler.statements import Guard
from onnxloom.dims import Size, is_nonnegative, maximum, symbols_of
from onnxloom.graph.model import Graph, Node
from onnxloom.opset.subgraphs import check_subgraphs

_ENDLESS = np.iinfo(np.int64).max


@lowering("Scan", since=9)
def scan(
    *inputs: Operand,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None,
    scan_input_directions: Sequence[int] | None,
    scan_output_axes: Sequence[int] | None,
    scan_output_directions: Sequence[int] | None,
    node: Node,
    builder: Builder,
    lower_body: LowerBody,
) -> tuple[Operand, ...]:
    with validating():
        check_subgraphs(node)
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    settings = _settings(scanned, scan_input_axes, scan_input_directions)
    count = builder.equal(*(x.shape[axis] for x, axis, _ in settings))

    def turn(number: Index, current: Sequence[Operand]) -> list[Operand]:
        elements = [element_of(x, axis, counted(number, count, backwards)) for x, axis, backwards in settings]
        return lower_body(body, [*current, *elements])

    results = iterate(builder, node, states, _unchanged(body, 0, 0, len(states)), count, turn)
    stacks = (
        in_order(stack, backwards).transposed([*range(1, axis + 1), 0, *range(axis + 1, stack.rank)])
        for stack, axis, backwards in _settings(results[len(states) :], scan_output_axes, scan_output_directions)
    )
    return (*results[: len(states)], *stacks)


@lowering("Loop")
def loop(
    count: Operand | None = None,
    condition: Operand | None = None,
    *states: Operand,
    body: Graph,
    node: Node,
    builder: Builder,
    lower_body: LowerBody,
) -> tuple[Operand, ...]:
    with validating():
        check_subgraphs(node)
    going = builder.constant(np.array(True)) if condition is None else condition
    unchanged = _unchanged(body, 1, 0, 1 + len(states))

    def turn(number: Index, current: Sequence[Operand]) -> list[Operand]:
        return lower_body(body, [builder.formula((), lambda _: index_value(number)), *current])

    limit = builder.constant(np.array(_ENDLESS)) if count is None else as_number(count)
    if count is not None and _count_is_fixed(body, condition):
        unchanged[0] = condition is not None or unchanged[0]
        if count.known.scalar is not None:
            return tuple(iterate(builder, node, (going, *states), unchanged, maximum(count.known.scalar, 0), turn)[1:])
        if len(body.outputs) > 1 + len(states):
            turns = measured(limit.at(()).apply("max", 0), builder, builder.measure)
            return tuple(iterate(builder, node, (going, *states), unchanged, turns, turn)[1:])
    recurrence = Recurrence(node, (going, *states), unchanged, turn, limit, None, is_conditional=condition is not None)
    return tuple(lower_recurrence(builder, recurrence)[1:])


def _count_is_fixed(body: Graph, condition: Operand | None) -> bool:
    """Whether no condition can stop a Loop before its count."""
    name = _source_of(body, body.output_names[0])
    stays_true = name == body.input_names[1] or (name in body.initializers and bool(body.constant(name).all()))
    return condition is None or (condition.known.scalar == 1 and stays_true)


def _settings(
    tensors: Sequence[Operand], axes: Sequence[int] | None, directions: Sequence[int] | None
) -> list[tuple[Operand, int, int]]:
    expect(all(not given or len(given) == len(tensors) for given in (axes, directions)), "its lists differ in length")
    listed = zip(tensors, axes or [0] * len(tensors), directions or [0] * len(tensors), strict=True)
    return [(x, axis_in(axis, x.rank), backwards) for x, axis, backwards in listed]


def counted(number: Index, count: Size, backwards: int) -> Index:
    return number * -1 + (count - 1) if backwards else number


def element_of(x: Operand, axis: int, number: Index) -> Operand:
    return x.view((*x.shape[:axis], *x.shape[axis + 1 :]), lambda at: [*at[:axis], number, *at[axis:]])


def in_order(stack: Operand, backwards: int) -> Operand:
    return stack.view(stack.shape, lambda at: replaced(at, 0, counted(at[0], stack.shape[0], backwards)))


def _source_of(body: Graph, name: str) -> str:
    while (node := body.producers.get(name)) and node.is_op("Identity"):
        name = node.inputs[0]
    return name


def _unchanged(body: Graph, first_input: int, first_output: int, count: int) -> list[bool]:
    """For each state, whether the body only hands it on."""
    pairs = zip(body.input_names[first_input : first_input + count], body.output_names[first_output:], strict=False)
    return [_source_of(body, output) == name for name, output in pairs]


def iterate(
    builder: Builder, node: Node, states: Sequence[Operand], unchanged: Sequence[bool], count: Size, turn: Turn
) -> list[Operand]:
    """The final states, then the stacks."""
    if all(unchanged) and node.outputs not in builder.loops.sequential:
        try:
            with builder.attempt():
                return _all_at_once(builder, states, count, turn)
        except UnsupportedError:
            builder.loops.sequential.add(node.outputs)
    limit = builder.formula((), lambda _: index_value(count))
    return lower_recurrence(builder, Recurrence(node, states, unchanged, turn, limit, count))


def _all_at_once(builder: Builder, states: Sequence[Operand], count: Size, turn: Turn) -> list[Operand]:
    (axis,) = builder.new_axes([count])
    statements = builder.blocks[-1].statements
    first = len(statements)
    builder.batch_axes.append(axis)
    builder.turns.append(Index.of(axis))
    elements = turn(Index.of(axis), states)[len(states) :]
    builder.turns.pop()
    builder.batch_axes.pop()
    expect(all(x.true_rank is None for x in elements), "the rank of what it stacks depends on data")
    if not is_nonnegative(count - 1):
        # With no turn, nothing that the body needs has to hold.
        for guard in statements[first:]:
            if isinstance(guard, Guard) and not symbols_of(count) <= symbols_of(guard.elements):
                expect(builder.may_guess, "its body has guards, and may make no turn")
                guard.is_guess = True
    return [*states, *(Operand(builder, (axis, *x.axes), x.value, is_text=x.is_text) for x in elements)]
