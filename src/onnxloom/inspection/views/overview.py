"""A model on one screen."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxloom.compiler.targets.target import host_target
from onnxloom.dims import TooComplexError
from onnxloom.errors import ModelError, OnnxLoomError
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Graph, Model, SparseTensor, ValueInfo
from onnxloom.graph.tensors import bits_of
from onnxloom.inspection.scopes import node_label
from onnxloom.inspection.views.trees import ForestSize, forest_size, forests_in
from onnxloom.inspection.views.view import View, operator_name, view_of
from onnxloom.reports import Block, Report, Table, byte_size, counted, plain
from onnxloom.values import STRING, Tensor, TensorType

_MOST_ROWS = 12


@dataclass(frozen=True)
class LeftToNumpy:
    node: str
    operator: str
    reason: str


@dataclass(frozen=True, repr=False)
class Overview(Report):
    """`parameters` counts the numbers in initializers, in constants and in lists of floats such as thresholds.

    `stored_bytes` is their size. Nodes and operators are counted at any depth, with local functions inlined.
    `on_numpy` lists the nodes that the compiler leaves to NumPy. It is None if only a run can tell.
    """

    name: str
    producer: str
    ir_version: int
    opsets: dict[str, int]
    inputs: dict[str, str]
    outputs: dict[str, str]
    nodes: int
    subgraphs: int
    functions: int
    operators: dict[str, int]
    parameters: int
    stored_bytes: int
    file_bytes: int | None
    forests: list[ForestSize]
    problem: str | None
    on_numpy: list[LeftToNumpy] | None = None

    def to_dict(self) -> dict[str, Any]:
        return plain(self)

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        most = rows and min(rows, _MOST_ROWS)
        opsets = ", ".join(f"{domain} {version}" for domain, version in self.opsets.items())
        parts = [counted(self.nodes, "node")]
        parts += [counted(n, noun) for n, noun in ((self.subgraphs, "subgraph"), (self.functions, "function")) if n]
        operators = ", ".join(f"{name}={count:,}" for name, count in self.operators.items())
        facts = [
            ("model", self.name + (f", from {self.producer}" if self.producer else "")),
            ("opsets", f"{opsets} (IR version {self.ir_version})"),
            *_labelled("inputs", [f"{name}: {type_}" for name, type_ in self.inputs.items()], most),
            *_labelled("outputs", [f"{name}: {type_}" for name, type_ in self.outputs.items()], most),
            ("graph", ", ".join(parts)),
            ("operators", operators or "none"),
            ("parameters", f"{self.parameters:,} in {byte_size(self.stored_bytes)}"),
        ]
        yield Table((), facts + ([("file", byte_size(self.file_bytes))] if self.file_bytes else []))
        if self.forests:
            cells = [
                (forest.node, *(f"{count:,}" for count in (forest.trees, forest.depth, forest.splits, forest.leaves)))
                for forest in self.forests[:most]
            ]
            yield Table(("forest", ">trees", ">depth", ">splits", ">leaves"), cells, len(self.forests) - len(cells))
        if self.on_numpy:
            cells = [(left.node, left.operator, left.reason) for left in self.on_numpy[:most]]
            yield Table(("on NumPy", "operator", "because"), cells, len(self.on_numpy) - len(cells))
        if self.problem:
            yield f"This model cannot run. {self.problem}"


def show(model: ModelSource | Model | View) -> Overview:
    """Inputs, outputs, opsets, operator counts, parameters and size; and the trees, depth and leaves of a forest."""
    view = view_of(model)
    graph, notes = view.model.graph, onnx.ModelProto.FromString(view.model.annotations)
    graphs = list(graph.walk())
    operators = Counter(operator_name(node) for inner in graphs for node in inner.nodes)
    stored = [tensor for inner in graphs for tensor in _stored_numbers(inner)]
    try:
        forests, problem = [*map(forest_size, forests_in(graph))], view.problem
    except ModelError as error:
        forests, problem = [], view.problem or str(error)
    return Overview(
        name=graph.name,
        producer=f"{notes.producer_name} {notes.producer_version}".strip(),
        ir_version=view.model.ir_version,
        opsets={domain or "ai.onnx": version for domain, version in sorted(view.model.opsets.items())},
        inputs=_typed(info for info in graph.inputs if info.name not in graph.initializers),
        outputs=_typed(graph.outputs),
        nodes=operators.total(),
        subgraphs=len(graphs) - 1,
        functions=view.n_functions,
        operators=dict(operators.most_common()),
        parameters=sum(tensor.size for tensor in stored),
        stored_bytes=sum(-(-tensor.size * bits_of(tensor.dtype) // 8) for tensor in stored),
        file_bytes=view.file_bytes,
        forests=forests,
        problem=problem,
        on_numpy=None if problem else _left_to_numpy(view.model),
    )


def _left_to_numpy(model: Model) -> list[LeftToNumpy] | None:
    from onnxloom.runtime.model import ParsedModel

    types = [info.type for info in model.graph.inputs]
    if (target := host_target()) is None or any(
        t is None or (isinstance(t, TensorType) and t.shape is None) for t in types
    ):
        return None
    try:
        lowered = ParsedModel(model, {}, zipmap=True, threads=1).lowered(target)
    except (OnnxLoomError, TooComplexError):
        return None
    found = (LeftToNumpy(node_label(c.nodes[0]), c.nodes[0].op_type, c.reason) for c in lowered.left_to_numpy())
    return list(dict.fromkeys(found))


def _typed(infos: Iterable[ValueInfo]) -> dict[str, str]:
    return {info.name: str(info.type or "?") for info in infos}


def _labelled(label: str, lines: list[str], most: int | None) -> list[tuple[str, str]]:
    shown = lines[:most] or ["none"]
    shown += [f"... and {len(lines) - len(shown):,} more"] * (len(lines) > len(shown))
    return [(label if index == 0 else "", line) for index, line in enumerate(shown)]


def _stored_numbers(graph: Graph) -> Iterator[Tensor]:
    attributes = (attribute for node in graph.nodes for attribute in node.attributes.values())
    # Lists of integers are axes, ids and labels.
    held = (attribute.value for attribute in attributes if attribute.kind != onnx.AttributeProto.INTS)
    for value in (*graph.initializers.values(), *held):
        tensor = value.values if isinstance(value, SparseTensor) else value
        if isinstance(tensor, np.ndarray) and tensor.dtype != STRING:
            yield tensor
