"""A trace runs NumPy kernels. Where the compiled engine answers otherwise, this finds the step at which it departs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from onnxloom.errors import RunError, quoted
from onnxloom.graph.model import Graph, Node
from onnxloom.inspection.comparing.differences import DEFAULT_ATOL, Gap, gap_between
from onnxloom.inspection.comparing.grids import quantized_values
from onnxloom.inspection.runs.records import inputs_table
from onnxloom.inspection.scopes import first_output, node_label
from onnxloom.inspection.values import ValueSummary, summarize
from onnxloom.opset.randomness import may_draw
from onnxloom.reports import Block, Note, Place, shortened_list
from onnxloom.values import Value

if TYPE_CHECKING:
    from onnxloom.runtime.session import InferenceSession

_MOST_FUSED = 8


@dataclass(frozen=True)
class CompiledFault:
    """`run` differs from the trace by `output_gap` in `output`. It departs by `gap` in `name`, which `node` writes.

    That node runs in a step with the nodes `fused`, as `kernels`. If `is_rounding`, the gap is one step of a quantized
    tensor, which either engine may take.
    """

    output: str
    output_gap: Gap
    name: str
    node: str
    operator: str
    gap: Gap
    is_rounding: bool
    kernels: tuple[str, ...]
    fused: tuple[str, ...]
    inputs: dict[str, ValueSummary] = field(repr=False)

    def blocks(self) -> Iterator[Block]:
        yield (
            f"`run` does not give this trace's outputs, since it runs compiled code and a trace runs NumPy. "
            f"In {quoted(self.output)}, {self.output_gap.how_far()}."
        )
        where = f"{self.operator} node {quoted(self.node)}"
        if self.is_rounding:
            yield Note(f"They part by one rounding step, which is no fault, in {where}.", Place(self.name))
            return
        step = f" It runs as {' + '.join(self.kernels)}" if self.kernels else ""
        step += f", in one step of {shortened_list(self.fused, _MOST_FUSED)}" if self.fused else ""
        text = f"The compiled engine departs at {where}, in {quoted(self.name)}: {self.gap.how_far()}."
        yield Note(text + step + "." * bool(step), Place(self.name))
        yield from inputs_table(self.inputs, ())


def compiled_fault(
    session: InferenceSession, feeds: Mapping[str, Value], traced: Mapping[str, Value]
) -> CompiledFault | None:
    """`traced` has the outputs that NumPy gave. Those that depend on random numbers are passed over."""
    parsed = session._parsed
    graph = parsed.graph

    def on_numpy(*names: str) -> list[Value]:
        return parsed.program(names, frozenset(feeds)).run(feeds)

    def gaps(names: tuple[str, ...], wanted: list[Value]) -> dict[str, Gap]:
        try:
            pairs = zip(names, session.run(names, feeds), wanted, strict=True)
        except RunError as error:
            return dict.fromkeys(names, Gap(mismatch=f"it fails: {str(error).rstrip('.')}"))
        return {name: gap_between(got, want, None, DEFAULT_ATOL) for name, got, want in pairs}

    output_gaps = gaps(graph.output_names, [traced[name] for name in graph.output_names])
    for output, output_gap in output_gaps.items():
        if not output_gap.agrees and output in graph.producers and not any(map(_is_random, _before(graph, output))):
            break
    else:
        return None
    # Each probe asks for one value alone, so that the nodes before it fuse as they do in `run`.
    name, gap, cleared = output, output_gap, set[str]()
    while suspects := [n for n in _values_before(graph, name) if n not in cleared]:
        probe = suspects[len(suspects) // 2]
        if (found := gaps((probe,), on_numpy(probe))[probe]).agrees:
            cleared |= {probe, *_values_before(graph, probe)}
        else:
            name, gap = probe, found
    node = graph.producers[name]
    steps = [] if output_gap.mismatch else session.profile(feeds, runs=1).nodes
    steps = [step for step in steps if Place(first_output(node)) in step.places]
    return CompiledFault(
        output,
        output_gap,
        name,
        node_label(node),
        node.op_type,
        gap,
        not gap.mismatch and gap.max_absolute <= 1 and name in quantized_values(graph),
        tuple(dict.fromkeys(kernel for step in steps for kernel in step.kernels)),
        tuple(dict.fromkeys(label for step in steps for label in step.fused)),
        dict(zip(node.reads, map(summarize, on_numpy(*node.reads)), strict=True)),
    )


def _before(graph: Graph, name: str) -> list[Node]:
    """The nodes that `name` needs, in running order."""
    needed, nodes = {name}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node.reads)
    return nodes[::-1]


def _values_before(graph: Graph, name: str) -> list[str]:
    nodes = _before(graph, name)
    read = {name for node in nodes for name in node.reads}
    return [name for node in nodes if not node.is_op("Constant") for name in node.outputs if name in read]


def _is_random(node: Node) -> bool:
    inner = (each for body in node.subgraphs for graph in body.walk() for each in graph.nodes)
    return any(map(may_draw, (node, *inner)))
