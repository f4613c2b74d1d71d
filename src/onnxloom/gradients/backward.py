"""The reverse sweep over the nodes of one tape."""

from collections.abc import Iterable, Sequence

from onnxloom.composites.tape import Tape
from onnxloom.composites.values import Var, total
from onnxloom.errors import GradientError, printable, quoted
from onnxloom.forests.table import TREE_OPERATORS
from onnxloom.gradients.functions import expand_schema_body
from onnxloom.gradients.paths import carriers
from onnxloom.gradients.quantized import INTEGER_PRODUCTS, QUANTIZERS, straight_through
from onnxloom.gradients.registry import Expansion, Gradients, SweepStep, rules
from onnxloom.graph.model import Node
from onnxloom.opset.functions import has_schema_body


def pull_back(tape: Tape, seeds: Iterable[tuple[Var, Var]], wrt: Sequence[Var]) -> list[Var | None]:
    """The gradients of `wrt`, None for zero, given pairs of a value on `tape` and its gradient."""
    sweep = _Sweep(tape, [value.name for value in wrt])
    for value, seed in seeds:
        sweep.receive(value.name, seed)
    sweep.run()
    return [sweep.gradients.get(value.name) for value in wrt]


def no_gradient(node: Node, cause: object) -> GradientError:
    message = f"Cannot differentiate the {node}: {printable(str(cause)).rstrip('.')}."
    return GradientError(message, node=node.name, operator=node.op_type)


class _Sweep:
    def __init__(self, tape: Tape, wrt: Sequence[str]) -> None:
        self.tape = tape
        self.gradients: dict[str, Var] = {}
        self._varied = set(wrt)
        # Integers that stand for varied floats, each with the node that rounded or multiplied them.
        self._quantized: dict[str, Node] = {}
        self._pending: list[Node] = []
        # For each node of an expansion, the model's own node that it stands for.
        self._origins: dict[Node, Node] = {}
        self._queue(tape.nodes)

    def receive(self, name: str, gradient: Var) -> None:
        gradient = gradient.shaped_as(self.tape.var(name))
        self.gradients[name] = total(self.gradients[name], gradient) if name in self.gradients else gradient

    def run(self) -> None:
        while self._pending:
            node = self._pending.pop()
            if any(name in self.gradients for name in node.outputs):
                try:
                    self._visit(node)
                except (ValueError, TypeError, LookupError) as error:
                    outer = self._origins.get(node, node)
                    cause = error if outer is node else f"in the {node.op_type} that it comes down to, {error}"
                    raise no_gradient(outer, cause) from None

    def _queue(self, nodes: Sequence[Node]) -> None:
        """Takes on those of `nodes` that depend on the variables."""
        for node in nodes:
            reads = carriers(node)
            quantizer = next((self._quantized[name] for name in reads if name in self._quantized), None)
            if quantizer or not self._varied.isdisjoint(reads):
                self._pending.append(node)
                quantizer = node if node.op_type in (*QUANTIZERS, *INTEGER_PRODUCTS) else quantizer
                for output in self.tape.vars(filter(None, node.outputs)):
                    if output.is_real:
                        self._varied.add(output.name)
                    elif quantizer:
                        self._quantized[output.name] = quantizer

    def _visit(self, node: Node) -> None:
        reads = carriers(node)
        rounded = [name for name in (*reads, node.outputs[0]) if name in self._quantized]
        # The body of Bernoulli is a comparison, which would pass for a gradient of zero. That of a forest holds it.
        has_body = has_schema_body(node) and node.op_type not in ("Bernoulli", *TREE_OPERATORS)
        entry = rules.find(node) or (expand_schema_body if has_body else None)
        if rounded and (entry := straight_through(node, source := self._quantized[rounded[0]])) is None:
            cause = f"it rounds to integers, and the {node.op_type} that reads them passes no gradient on"
            raise no_gradient(source, f"{cause}. Use the model from before quantization, or its QDQ form")
        if entry is None:
            raise ValueError("the operator has no gradient")
        seeds = [self.gradients.get(name) for name in node.outputs]
        wanted = frozenset(name for name in reads if name in self._varied or name in self._quantized)
        step, start = SweepStep(self.tape, node, seeds, wanted), len(self.tape.nodes)
        result = entry(step)
        if isinstance(result, Expansion):
            self.tape.replace(node, result.outputs)
            self._origins |= dict.fromkeys(self.tape.nodes[start:], self._origins.get(node, node))
            self._queue(self.tape.nodes[start:])
        else:
            self._hand_on(step, result)

    def _hand_on(self, step: SweepStep, gradients: Gradients) -> None:
        for position, name in enumerate((*step.node.inputs, *step.node.captured)):
            if name not in step.wanted:
                continue
            if position >= len(gradients):
                raise ValueError(f"it has no gradient with respect to its input {quoted(name)}")
            if gradient := gradients[position]:
                self.receive(name, gradient)
