"""Scan, Loop and If. Independent iterations become whole-array work, and a recurrence becomes a loop on the tape."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from onnxloom.compiler.formulas import INT64, Axis, Buffer, Expr, Index, UnsupportedError, index_value, product, read
from onnxloom.compiler.lowering.builder import Builder, Operand
from onnxloom.compiler.lowering.registry import LowerBody, axis_in, expect, lowering, pointwise, replaced, validating
from onnxloom.compiler.statements import Repeat
from onnxloom.dims import Size
from onnxloom.graph.model import Graph, Node
from onnxloom.opset.subgraphs import check_subgraphs

# From a turn's number and the states to the next states, followed by the elements to stack.
Turn: TypeAlias = Callable[[Index, Sequence[Operand]], list[Operand]]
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

    results = iterate(builder, states, _unchanged(body, 0, 0, len(states)), count, turn)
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

    if count is not None and count.known.scalar is not None and count_is_fixed(body, condition):
        unchanged[0] = condition is not None or unchanged[0]
        return tuple(iterate(builder, (going, *states), unchanged, count.known.scalar, turn)[1:])
    expect(len(body.outputs) == 1 + len(states), "it stacks results, and its number of turns depends on data")
    limit = builder.constant(np.array(_ENDLESS)) if count is None else count
    return tuple(_repeat(builder, (going, *states), unchanged, limit, turn, conditional=condition is not None)[1:])


def count_is_fixed(body: Graph, condition: Operand | None) -> bool:
    """Whether no condition can stop a Loop before its count."""
    name = _source_of(body, body.output_names[0])
    stays_true = name == body.input_names[1] or (name in body.initializers and bool(body.constant(name).all()))
    return condition is None or (condition.known.scalar == 1 and stays_true)


@lowering("If")
def if_(
    condition: Operand, *, then_branch: Graph, else_branch: Graph, node: Node, builder: Builder, lower_body: LowerBody
) -> tuple[Operand, ...]:
    """Inside a loop, running both branches costs less than going back to Python."""
    with validating():
        check_subgraphs(node)
    if isinstance(known := condition.known.scalar, int):
        return tuple(lower_body(then_branch if known else else_branch, ()))
    # A Loop in the branch that is not taken might never end.
    graphs = (*then_branch.walk(), *else_branch.walk())
    expect(builder.depth or builder.batch_axes, "its condition depends on data")
    expect(not any(n.is_op("Loop") for g in graphs for n in g.nodes), "a branch of it holds a Loop")
    pairs = list(zip(lower_body(then_branch, ()), lower_body(else_branch, ()), strict=True))
    expect(all(a.shape == b.shape for a, b in pairs), "its branches give different shapes")
    return tuple(pointwise(Expr.select, builder.reshape(condition, ()), a, b) for a, b in pairs)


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
    builder: Builder, states: Sequence[Operand], unchanged: Sequence[bool], count: Size, turn: Turn
) -> list[Operand]:
    builder.at_most(0, count)
    if all(unchanged):
        with suppress(UnsupportedError), builder.attempt():
            return _all_at_once(builder, states, count, turn)
    return _repeat(builder, states, unchanged, builder.formula((), lambda _: index_value(count)), turn, stacked=count)


def _all_at_once(builder: Builder, states: Sequence[Operand], count: Size, turn: Turn) -> list[Operand]:
    (axis,) = builder.new_axes([count])
    builder.batch_axes.append(axis)
    elements = turn(Index.of(axis), states)[len(states) :]
    builder.batch_axes.pop()
    return [*states, *(Operand(builder, (axis, *element.axes), element.value) for element in elements)]


def _repeat(
    builder: Builder,
    initial: Sequence[Operand],
    unchanged: Sequence[bool],
    count: Operand,
    turn: Turn,
    *,
    stacked: Size = 0,
    conditional: bool = False,
) -> list[Operand]:
    """The final states, then stacks of `stacked` elements. If `conditional`, the first state is the condition."""
    expect(not builder.batch_axes, "it is a recurrence inside a loop that runs all at once")
    node, outer, inner = builder.node, builder.depth, builder.depth + 1
    buffers = [None if same else _variable(state, outer) for state, same in zip(initial, unchanged, strict=True)]
    current = [
        state if buffer is None else builder.whole(buffer) for state, buffer in zip(initial, buffers, strict=True)
    ]
    going = _variable(_as_number(initial[0]) if conditional else builder.constant(np.array(1)), outer)
    limit, number = builder.dense(_as_number(count)), Buffer(INT64, (), inner, dense=True)
    builder.blocks.append([])
    results = turn(Index.of(read(number)), current)
    builder.node = node
    stacks = []
    for element in results[len(initial) :]:
        stacks.append(stack := Buffer(element.dtype, (stacked, *element.shape), outer, dense=True))
        builder.write(stack, [Index.of(read(number)), *map(Index.of, element.axes)], element.axes, element.value, inner)
    updates = [(buffer, result) for buffer, result in zip(buffers, results, strict=False) if buffer is not None]
    _update(builder, [*updates, *([(going, _as_number(results[0]))] if conditional else [])], inner)
    body = builder.blocks.pop()
    builder.blocks[-1].append(Repeat(node, number, limit, going, body))
    finals = (
        x if buffer is None else builder.whole(builder.copy(x, outer))
        for x, buffer in zip(current, buffers, strict=True)
    )
    return [*finals, *map(builder.whole, stacks)]


def _as_number(x: Operand) -> Operand:
    expect(product(x.shape) == 1 and x.dtype.kind in "ib", "its count or condition is not one integer or boolean")
    return x.builder.reshape(x, ()).map(lambda value: value.cast(INT64))


def _variable(initial: Operand, depth: int) -> Buffer:
    """A buffer that is set before a loop, and changed inside it."""
    buffer = Buffer(initial.dtype, initial.shape, depth + 1, dense=True)
    initial.builder.write(buffer, [Index.of(axis) for axis in initial.axes], initial.axes, initial.value, depth)
    return buffer


def _update(builder: Builder, updates: Sequence[tuple[Buffer, Operand]], depth: int) -> None:
    """Every new value is in memory of its own before any state is overwritten."""
    variables, settled = {buffer for buffer, _ in updates}, []
    for buffer, value in updates:
        expect(value.rank == len(buffer.shape), "the rank of a state changes from turn to turn")
        for old, new in zip(buffer.shape, value.shape, strict=True):
            builder.equal(old, new)
        own = builder.dense(value)
        if own in variables:
            own = builder.dense(builder.whole(builder.copy(value, depth)))
        settled.append((buffer, own))
    for buffer, own in settled:
        axes = [Axis(size) for size in buffer.shape]
        position = [Index.of(axis) for axis in axes]
        source = builder.reshape(builder.whole(own), buffer.shape)
        builder.write(buffer, position, axes, source.at(position), depth)
