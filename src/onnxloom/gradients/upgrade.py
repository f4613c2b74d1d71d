"""Raises the standard nodes of a model to the one opset that its gradient is written in, keeping their meaning."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from onnxloom.composites.experimental import early_normalization_axes
from onnxloom.composites.facts import Facts
from onnxloom.errors import GradientError, quoted
from onnxloom.graph.builder import GraphBuilder, Names, make_attribute, make_node
from onnxloom.graph.model import Graph, Model, Node, ValueInfo
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.opset.schemas import attribute_value, find_schema, schema_of

# The rules, and the standard forms of the ai.onnx.ml operators, are written for this opset and later ones.
LEAST_OPSET = 21
_LEAST_IR_VERSION = 10
_OLDEST_OPSET = 7


class _Context(GraphBuilder):
    """Collects the raised nodes of `source`."""

    def __init__(self, source: Graph, opset: int, names: Names) -> None:
        super().__init__({"": opset}, names)
        self.source = source

    @cached_property
    def facts(self) -> Facts:
        return Facts(self.source)

    @cached_property
    def read(self) -> frozenset[str]:
        return frozenset((*self.source.output_names, *(name for node in self.source.nodes for name in node.reads)))

    def integers(self, values: Any) -> str:
        return "" if values is None else self.constant(values, np.int64)

    def number_like(self, value: float | None, other: str) -> str:
        return "" if value is None else self.op("CastLike", self.constant(value, np.float32), other)

    def finishing(self, node: Node, op_type: str, *inputs: str, **attributes: Any) -> Node:
        """A node that writes the first output of `node`."""
        return make_node(op_type, inputs, node.outputs[:1], self.opsets[""], name=node.name, **attributes)


_Upgrade: TypeAlias = Callable[[_Context, Node], Node]
_UPGRADES: dict[str, list[tuple[int, _Upgrade]]] = defaultdict(list)


def raised_model(model: Model) -> Model:
    versions = [node.version for graph in model.graph.walk() for node in graph.nodes if not node.domain]
    opset, graph = max([LEAST_OPSET, model.opsets.get("", 0), *versions]), model.graph
    if model.ir_version < 4:  # Initializers had to be listed as inputs, and were constants all the same.
        graph = replace(graph, inputs=tuple(info for info in graph.inputs if info.name not in graph.initializers))
    ir_version = max(model.ir_version, _LEAST_IR_VERSION)
    return replace(model, graph=raised_graph(graph, opset), opsets={**model.opsets, "": opset}, ir_version=ir_version)


def raised_graph(graph: Graph, opset: int, names: Names | None = None) -> Graph:
    context = _Context(graph, opset, names or Names(graph))
    for node in graph.nodes:
        node = map_subgraphs(node, lambda body: raised_graph(body, opset, context.names))
        context.nodes.append(node if node.domain or node.version == opset else _raised_node(context, node, opset))
    return replace(graph, nodes=tuple(context.nodes), initializers={**graph.initializers, **context.initializers})


def _raised_node(context: _Context, node: Node, opset: int) -> Node:
    schema, oldest = schema_of(node), find_schema("", node.op_type, _OLDEST_OPSET)
    if schema and oldest and schema.since < oldest.since:
        raise _too_old(node, f"gradients need opset {_OLDEST_OPSET} or later")
    version = node.version
    for changed, upgrade in _UPGRADES.get(node.op_type, ()):
        if version < changed <= opset:
            node = upgrade(context, node)
    return replace(node, version=opset)


def _too_old(node: Node, cause: str) -> GradientError:
    message = f"The {node} is of opset {node.version}, and {cause}. Export the model at a later opset."
    return GradientError(message, node=node.name, operator=node.op_type)


def _upgrade(*op_types: str, at: int) -> Callable[[_Upgrade], _Upgrade]:
    """Registers how to restate a node from before the opset `at`."""

    def register(function: _Upgrade) -> _Upgrade:
        for op_type in op_types:
            _UPGRADES[op_type].append((at, function))
        return function

    return register


def _edited(node: Node, *added_inputs: str, **changes: Any) -> Node:
    """An attribute that is changed to None is removed."""
    attributes = {name: make_attribute(a) for name, a in {**node.attributes, **changes}.items() if a is not None}
    inputs = [*node.inputs, *added_inputs]
    while inputs and not inputs[-1]:
        inputs.pop()
    return replace(node, inputs=tuple(inputs), attributes=attributes)


def _given(node: Node, name: str) -> Any:
    """An attribute that the node sets. An empty list meant the same as none."""
    value = node.attributes[name].plain if name in node.attributes else None
    return None if value == () else value


def _as_inputs(*names: str) -> _Upgrade:
    return lambda c, node: _edited(node, *(c.integers(_given(node, name)) for name in names), **dict.fromkeys(names))


_upgrade("Squeeze", "Unsqueeze", "ReduceSum", at=13)(_as_inputs("axes"))
for _kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"):
    _upgrade(f"Reduce{_kind}", at=18)(_as_inputs("axes"))
_upgrade("Slice", at=10)(_as_inputs("starts", "ends", "axes"))
_upgrade("Split", at=13)(_as_inputs("split"))
_upgrade("Split", at=18)(lambda c, n: n if any(n.inputs[1:]) else _edited(n, num_outputs=len(n.outputs)))
_upgrade("TopK", at=10)(lambda c, n: _edited(n, c.integers([_given(n, "k")]), k=None))
_upgrade("Scatter", at=11)(lambda c, n: replace(n, op_type="ScatterElements"))
_upgrade("RoiAlign", at=16)(lambda c, n: _edited(n, coordinate_transformation_mode="output_half_pixel"))
_upgrade("HammingWindow", at=29)(lambda c, n: _edited(n, alpha=25 / 46, beta=21 / 46))
_upgrade("GridSample", at=20)(lambda c, n: _edited(n, mode=attribute_value(n, "mode").removeprefix("bi")))


@_upgrade("Clip", at=11)
def _clip(c: _Context, node: Node) -> Node:
    return _edited(node, *(c.number_like(_given(node, n), node.inputs[0]) for n in ("min", "max")), min=None, max=None)


@_upgrade("Pad", at=11)
def _pad(c: _Context, node: Node) -> Node:
    filler = c.number_like(_given(node, "value") or None, node.inputs[0])
    return _edited(node, c.integers(attribute_value(node, "pads")), filler, pads=None, value=None)


@_upgrade("DFT", at=20)
def _dft(c: _Context, node: Node) -> Node:
    return _edited(node, *[""] * (2 - len(node.inputs)), c.integers(attribute_value(node, "axis")), axis=None)


@_upgrade("Dropout", at=12)
def _dropout(c: _Context, node: Node) -> Node:
    if node.version >= 10 or not any(node.outputs[1:]):
        return _edited(node, ratio=None)
    # The mask had the type of the data.
    mask = c.op("Expand", c.number_like(1, node.inputs[0]), c.op("Shape", node.inputs[0]))
    c.alias(mask, node.outputs[1])
    return c.finishing(node, "Identity", node.inputs[0])


@_upgrade("Softmax", "LogSoftmax", "Hardmax", at=13)
def _softmax(c: _Context, node: Node) -> Node:
    (x,), axis = node.inputs, attribute_value(node, "axis")
    if axis == -1 or axis + 1 == len(c.facts.shape(x) or ()):
        return _edited(node, axis=-1)
    rows = c.op(node.op_type, c.op("Flatten", x, axis=axis), axis=-1)
    return c.finishing(node, "Reshape", rows, c.op("Shape", x), allowzero=1)


@_upgrade("BatchNormalization", at=14)
def _batch_normalization(c: _Context, node: Node) -> Node:
    training, spatial = len(node.outputs) > 1, attribute_value(node, "spatial", 1)
    for name in c.read.intersection(filter(None, node.outputs[3 if spatial else 1 :])):
        raise _too_old(node, f"its output {quoted(name)} no longer exists")
    statistics = [name or c.names.fresh("statistic") for name in (*node.outputs, "", "")[1:3]] if training else []
    node = replace(_edited(node, spatial=None, training_mode=training), outputs=(node.outputs[0], *statistics))
    if spatial:
        return node
    # Each position was a channel of its own.
    x, *parameters = node.inputs
    inputs = c.op("Flatten", x), *(c.op("Reshape", name, c.integers([-1])) for name in parameters)
    flat = c.names.fresh("flat")
    c.nodes.append(replace(node, inputs=inputs, outputs=(flat, *statistics), version=c.opsets[""], name=""))
    return c.finishing(node, "Reshape", flat, c.op("Shape", x), allowzero=1)


@_upgrade("MeanVarianceNormalization", at=9)
def _early_normalization(c: _Context, node: Node) -> Node:
    (x,), axes = node.inputs, early_normalization_axes(attribute_value(node, "across_channels"))
    if attribute_value(node, "normalize_variance"):
        return c.finishing(node, node.op_type, x, axes=axes)
    return c.finishing(node, "Sub", x, c.op("ReduceMean", x, c.integers(axes)))


@_upgrade("GroupNormalization", at=21)
def _group_normalization(c: _Context, node: Node) -> Node:
    x, *by_group = node.inputs
    width = c.op("Div", c.op("Shape", x, start=1, end=2), c.integers([attribute_value(node, "num_groups")]))
    columns = (c.op("Expand", c.op("Unsqueeze", name, c.integers([1])), width) for name in by_group)
    return replace(node, inputs=(x, *(c.op("Reshape", name, c.integers([-1])) for name in columns)))


@_upgrade("Upsample", at=11)
@_upgrade("Resize", at=11)
def _early_resize(c: _Context, node: Node) -> Node:
    x, mode = node.inputs[0], attribute_value(node, "mode").removeprefix("bi")
    scales = node.inputs[1] if node.inputs[1:] else c.constant(attribute_value(node, "scales"), np.float32)
    settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    if mode == "nearest" and node.op_type == "Resize":  # It rounded up where it shrank, and down elsewhere.
        one = c.constant(1, np.float32)
        x = c.op("Resize", x, "", c.op("Min", scales, one), nearest_mode="ceil", **settings)
        scales = c.op("Max", scales, one)
    return c.finishing(node, "Resize", x, "", scales, nearest_mode="floor", **settings)


@_upgrade("Resize", at=13)
def _resize(c: _Context, node: Node) -> Node:
    """Scales had to be given, as an empty tensor, beside sizes."""
    return replace(node, inputs=(*node.inputs[:2], "", node.inputs[3])) if any(node.inputs[3:]) else node


@_upgrade("Scan", at=9)
def _batched_scan(c: _Context, node: Node) -> Node:
    """It had a batch axis, which becomes an outer Scan."""
    lengths, *inputs = node.inputs
    if lengths:
        raise _too_old(node, "its sequence_lens has no later form")
    rows, results = ([c.names.fresh("row") for _ in names] for names in (inputs, node.outputs))
    inner = _edited(node, directions=None, scan_input_directions=_given(node, "directions"))
    inner = replace(inner, inputs=tuple(rows), outputs=tuple(results), version=c.opsets[""], name="")
    body = Graph((inner,), tuple(map(ValueInfo, rows)), tuple(map(ValueInfo, results)), name="batch")
    return make_node("Scan", inputs, node.outputs, c.opsets[""], name=node.name, body=body, num_scan_inputs=len(inputs))
