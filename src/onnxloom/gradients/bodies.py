"""What the gradients of If, Scan and Loop share: a backward body runs the forward one again, then sweeps it."""

from collections.abc import Sequence
from dataclasses import replace

from onnxloom.composites.tape import Tape
from onnxloom.composites.values import Var, total, zeros_like
from onnxloom.gradients.backward import pull_back
from onnxloom.gradients.paths import downstream, upstream
from onnxloom.gradients.registry import Gradients, SweepStep
from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.opset.randomness import RANDOM_OPERATORS


class DifferentiatedLoop:
    """A Scan or Loop that carries `count` states, which follow `skipped` inputs and outputs of its body.

    Only the `live` states, which depend on the variables and matter to the result, carry gradients.
    """

    def __init__(self, step: SweepStep, count: int, skipped: tuple[int, int] = (0, 0)) -> None:
        self.step, self.count, self._skipped = step, count, skipped
        self.body: Graph = step.node.attributes["body"].value
        self.captured = [name for name in step.node.captured if name in step.wanted]
        self.stacked = [k for k in range(count, len(step.seeds)) if step.seeds[k]]
        self.live = self._live_states()

    def _live_states(self) -> list[int]:
        step, body = self.step, self.body
        inputs, outputs = body.input_names[self._skipped[0] :], body.output_names[self._skipped[1] :]
        given = dict(zip(inputs, step.node.inputs[self._skipped[0] :], strict=True))
        states = [k for k in range(self.count) if step.tape.var(given[inputs[k]]).is_real]
        varied = {*self.captured, *(name for name in inputs if given[name] in step.wanted)}
        useful = {k for k, seed in enumerate(step.seeds) if seed}
        while True:  # Each round follows both kinds of dependence through one more turn.
            changed, needed = downstream(body.nodes, varied), upstream(body.nodes, (outputs[k] for k in useful))
            more_varied = {inputs[k] for k in states if outputs[k] in changed} - varied
            more_useful = {k for k in states if inputs[k] in needed} - useful
            if not (more_varied or more_useful):
                return [k for k in states if k in useful and inputs[k] in varied]
            varied |= more_varied
            useful |= more_useful

    def initial_gradients(self) -> list[Var]:
        """What the backward pass carries at its start: the seeds of the live states, and empty sums."""
        return [*map(self.step.seed, self.live), *map(zeros_like, self.step.tape.vars(self.captured))]

    def turn(
        self, tape: Tape, inputs: Sequence[Var], seeds: Sequence[Var], also: Sequence[Var] = ()
    ) -> tuple[list[Var], list[Var]]:
        """Puts one backward turn on `tape`, given the body's inputs and the seeds of its `stacked` outputs.

        Gives new inputs for what the pass carries; then their next values, followed by the gradients of `also`.
        """
        outputs = tape.inline(self.body, inputs)[self._skipped[1] :]
        states, captured = [inputs[self._skipped[0] + k] for k in self.live], tape.vars(self.captured)
        carried = [tape.input(v, v.known_shape, sequence=v.is_sequence) for v in (*states, *captured)]
        for value, k in zip(carried, self.live, strict=False):
            value.shaped_as(outputs[k])
        seeded = [outputs[k] for k in (*self.live, *self.stacked)]
        wrt = [*states, *captured, *also]
        found = pull_back(tape, zip(seeded, [*carried[: len(states)], *seeds], strict=True), wrt)
        results = [gradient or zeros_like(value) for value, gradient in zip(wrt, found, strict=True)]
        for position in range(len(states), len(carried)):
            results[position] = total(carried[position], results[position])
        return carried, results

    def gradients(self, final: Sequence[Var], also: dict[int, Var]) -> Gradients:
        """One gradient for each input and captured value, from what the pass ends with and `also` by position."""
        by_position = also | {self._skipped[0] + k: value for k, value in zip(self.live, final, strict=False)}
        by_name = dict(zip(self.captured, final[len(self.live) :], strict=False))
        node = self.step.node
        return [*map(by_position.get, range(len(node.inputs))), *map(by_name.get, node.captured)]


def backward_body(tape: Tape, inputs: Sequence[Var], outputs: Sequence[Var]) -> Graph:
    body = tape.body(inputs, outputs)
    _refuse_random(body, tape)
    return body


def _refuse_random(graph: Graph, tape: Tape) -> None:
    for node in graph.nodes:
        mode = node.inputs[2] if node.is_op("Dropout") and len(node.inputs) > 2 else ""
        if node.is_op(*RANDOM_OPERATORS) or (mode and ((training := tape.var(mode).value) is None or training)):
            raise ValueError(
                f"its body would run again for the gradient, and the {node.op_type} in it would draw "
                "other random numbers. Draw them outside the body"
            )
        for subgraph in node.subgraphs:
            (inner := tape.subgraph()).extend(subgraph)
            _refuse_random(subgraph, inner)


def extended(body: Graph, tape: Tape, inputs: Sequence[ValueInfo], outputs: Sequence[ValueInfo]) -> Graph:
    """`body` with the nodes of `tape` too, and a new signature."""
    tape.nodes[:0] = body.nodes
    return tape.finish(replace(body, inputs=tuple(inputs), outputs=tuple(outputs)))
