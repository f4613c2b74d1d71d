"""If, Scan and Loop. The forward node is made to keep the states that the backward one needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxloom.composites.tape import Tape
from onnxloom.composites.values import Var, zeros_like
from onnxloom.gradients.backward import pull_back
from onnxloom.gradients.bodies import DifferentiatedLoop, backward_body, extended
from onnxloom.gradients.registry import Gradients, SweepStep, rules
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Graph
from onnxloom.opset.axes import positive_axis
from onnxloom.opset.schemas import attribute_value
from onnxloom.opset.subgraphs import check_subgraphs

_BRANCHES = ("then_branch", "else_branch")
_Shape = tuple[Any, ...] | None


@rules("If")
def if_(step: SweepStep) -> Gradients:
    check_subgraphs(node := step.node)
    captured = [name for name in node.captured if name in step.wanted]
    known = step.inputs[0].value

    def backward(branch: Graph, taken_if: bool) -> Graph:
        tape = step.tape.subgraph()
        wrt = tape.vars(captured)
        # A branch that is never taken may not even fit the shapes around it.
        pairs = zip(tape.inline(branch), step.seeds, strict=True) if known is None or known == taken_if else ()
        found = pull_back(tape, [(output, tape.var(seed.name)) for output, seed in pairs if seed], wrt)
        return backward_body(tape, [], [g or zeros_like(value) for g, value in zip(found, wrt, strict=True)])

    branches = {name: backward(node.attributes[name].value, name == "then_branch") for name in _BRANCHES}
    by_name = dict(zip(captured, step.tape.emit("If", step.inputs, len(captured), **branches), strict=True))
    return None, *map(by_name.get, node.captured)


@rules("Scan")
def scan(step: SweepStep) -> Gradients:
    check_subgraphs(node := step.node)
    tape, inputs = step.tape, step.inputs
    count = len(inputs) - attribute_value(node, "num_scan_inputs")
    recurrence, body = DifferentiatedLoop(step, count), tape.subgraph()
    if any(value.is_sequence for value in tape.vars(recurrence.captured)):
        raise ValueError("a Scan cannot sum the gradient of a sequence that its body reads")
    # Each sequence that the backward Scan may read, with its axis and direction. States are stacked on axis 0.
    reading = [(0, 1)] * count + _reversed_settings(step, "input", len(inputs) - count)
    written = _reversed_settings(step, "output", len(node.outputs) - count)
    rows = [body.input(state, state.known_shape) for state in inputs[:count]]
    rows += [body.input(x, _without(x, axis)) for x, (axis, _) in zip(inputs[count:], reading[count:], strict=True)]
    seeds = [step.seed(k) for k in recurrence.stacked]
    reading += [written[k - count] for k in recurrence.stacked]
    seed_rows = [body.input(g, _without(g, axis)) for g, (axis, _) in zip(seeds, reading[len(rows) :], strict=True)]
    wanted = [k for k in range(count, len(inputs)) if node.inputs[k] in step.wanted]
    carried, results = recurrence.turn(body, rows, seed_rows, [rows[k] for k in wanted])
    if not results:
        return recurrence.gradients([], {})
    graph = backward_body(body, [*carried, *rows, *seed_rows], results)
    read = {name for inner in graph.nodes for name in inner.reads}
    used = [k for k, row in enumerate([*rows, *seed_rows]) if row.name in read] or [count]
    graph = replace(graph, inputs=(*graph.inputs[: len(carried)], *(graph.inputs[len(carried) + k] for k in used)))
    sequences = dict(enumerate([*inputs, *seeds])) | _scan_keeping(step, count, [k for k in used if k < count])
    final = tape.emit(
        "Scan",
        [*recurrence.initial_gradients(), *(sequences[k] for k in used)],
        len(results),
        body=graph,
        num_scan_inputs=len(used),
        **_settings("input", [reading[k] for k in used]),
        **_settings("output", [reading[k] for k in wanted]),
    )
    return recurrence.gradients(final, dict(zip(wanted, final[len(carried) :], strict=True)))


def _reversed_settings(step: SweepStep, side: str, count: int) -> list[tuple[int, int]]:
    axes, directions = (attribute_value(step.node, f"scan_{side}_{n}") or [0] * count for n in ("axes", "directions"))
    return [(axis, 1 - direction) for axis, direction in zip(axes, directions, strict=True)]


def _settings(side: str, pairs: Sequence[tuple[int, int]]) -> dict[str, Any]:
    return dict(zip((f"scan_{side}_axes", f"scan_{side}_directions"), zip(*pairs, strict=True), strict=False))


def _without(x: Var, axis: int) -> _Shape:
    if x.known_shape is None:
        return None
    return tuple(size for other, size in enumerate(x.shape) if other != positive_axis(axis, x.rank))


def _scan_keeping(step: SweepStep, count: int, kept: Sequence[int]) -> dict[int, Var]:
    """Replaces the Scan by one that also stacks the states `kept`, as each turn receives them."""
    if not kept:
        return {}
    node, body, tape = step.node, step.node.attributes["body"].value, step.tape.subgraph()
    states = [tape.declare(body.input_names[k], step.inputs[k], step.inputs[k].known_shape) for k in kept]
    graph = extended(body, tape, body.inputs, [*body.outputs, *map(tape.output, states)])
    written = [(axis, 1 - back) for axis, back in _reversed_settings(step, "output", len(node.outputs) - count)]
    attributes = {**node.attributes, "body": graph, **_settings("output", written + [(0, 0)] * len(kept))}
    outputs = step.tape.emit("Scan", step.inputs, len(node.outputs) + len(kept), **attributes)
    step.tape.replace(node, outputs)
    return dict(zip(kept, outputs[len(node.outputs) :], strict=True))


@rules("Loop")
def loop(step: SweepStep) -> Gradients:
    check_subgraphs(step.node)
    tape, initial = step.tape, step.inputs[2:]
    recurrence, body = DifferentiatedLoop(step, len(initial), skipped=(2, 1)), tape.subgraph()
    shapes = _state_shapes(tape, recurrence.body, initial)
    # The forward Loop is yet to be made, for it keeps only what this body turns out to read.
    turns = tape.input(tape.constant(0, np.int64), ())
    histories = [
        tape.input(state, (None, *state.shape)) if _is_steady(state, shape) else tape.input(state, None, sequence=True)
        for state, shape in zip(initial, shapes, strict=True)
    ]
    done, going = _counters(body)
    turn = -done + turns - 1
    states = [
        _recalled(body.var(h.name), turn, s, shape) for h, s, shape in zip(histories, initial, shapes, strict=True)
    ]
    seeds = [body.var(step.seed(k).name).op("Gather", turn) for k in recurrence.stacked]
    carried, results = recurrence.turn(body, [turn, body.constant(True, bool), *states], seeds)
    if not results:
        return recurrence.gradients([], {})
    graph = backward_body(body, [done, going, *carried], [going, *results])
    kept = {k: history for k, history in enumerate(histories) if history.name in graph.outer_names}
    if any(initial[k].is_sequence for k in kept):
        raise ValueError("its body reads back a sequence that it carries, and only appending to one has a gradient")
    _loop_keeping(step, shapes, turns, kept)
    final = tape.emit("Loop", [turns, None, *recurrence.initial_gradients()], len(results), body=graph)
    return recurrence.gradients(final, {})


def _counters(body: Tape) -> tuple[Var, Var]:
    """The first two inputs of a Loop's body."""
    return body.input(body.constant(0, np.int64), ()), body.input(body.constant(True, bool), ())


def _is_steady(initial: Var, shape: _Shape) -> bool:
    return not initial.is_sequence and shape is not None and None not in shape


def _recalled(history: Var, turn: Var, initial: Var, shape: _Shape) -> Var:
    state = history.op("SequenceAt" if history.is_sequence else "Gather", turn)
    return history.tape.declare(state.name, initial, shape, sequence=initial.is_sequence)


def _state_shapes(tape: Tape, body: Graph, initial: Sequence[Var]) -> list[_Shape]:
    """The shape of each state on every turn, with None for what may change."""
    shapes = [None if state.is_sequence else state.known_shape for state in initial]
    while True:
        trial = tape.subgraph()
        states = [trial.input(s, shape, sequence=s.is_sequence) for s, shape in zip(initial, shapes, strict=True)]
        following = trial.inline(body, [*_counters(trial), *states])[1:]
        common = [_common(shape, state.known_shape) for shape, state in zip(shapes, following, strict=False)]
        if common == shapes:
            return shapes
        shapes = common


def _common(first: _Shape, second: _Shape) -> _Shape:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _loop_keeping(step: SweepStep, shapes: Sequence[_Shape], turns: Var, kept: dict[int, Var]) -> None:
    """Replaces the Loop by one that counts its `turns`, and writes the history of each state in `kept`.

    A history is stacked, or a sequence if the state may change shape.
    """
    node, body, tape = step.node, step.node.attributes["body"].value, step.tape.subgraph()
    limit, condition, *initial = step.inputs + [None] * (2 - len(node.inputs))
    states = {k: tape.declare(body.input_names[2 + k], initial[k], shapes[k]) for k in kept}
    listed, stacked = ([k for k in kept if kept[k].is_sequence == wanted] for wanted in (True, False))
    counter, lists = tape.input(turns, ()), [tape.input(initial[k], None, sequence=True) for k in listed]
    following = [counter + 1, *(held.op("SequenceInsert", states[k]) for held, k in zip(lists, listed, strict=True))]
    carried, scanned = body.outputs[: 1 + len(initial)], body.outputs[1 + len(initial) :]
    outputs = [*carried, *map(tape.output, following), *scanned, *(tape.output(states[k]) for k in stacked)]
    graph = extended(body, tape, [*body.inputs, *map(tape.formal, [counter, *lists])], outputs)
    empties = [step.tape.emit("SequenceEmpty", [], dtype=code_of(initial[k].dtype))[0] for k in listed]
    inputs = [limit, condition, *initial, step.tape.constant(0, np.int64), *empties]
    results = step.tape.emit("Loop", inputs, len(outputs) - 1, body=graph)
    start, end = len(initial) + len(following), len(results) - len(stacked)
    step.tape.replace(node, [*results[: len(initial)], *results[start:end]])
    names = [turns.name, *(kept[k].name for k in (*listed, *stacked))]
    for value, name in zip([*results[len(initial) : start], *results[end:]], names, strict=True):
        step.tape.alias(value, name)
