"""Each layer's own error, apart from what it inherits.

The exact model runs once more with every layer reading the other model's values. What a layer then gives differs from
the exact value by the error that it inherits, and from the other model's value by the error that it adds.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnxloom.errors import OnnxLoomError
from onnxloom.graph.builder import Names
from onnxloom.graph.model import Graph, Model, Node, ValueInfo
from onnxloom.inspection.comparing.differences import absolute_errors
from onnxloom.inspection.comparing.engines import run_on
from onnxloom.inspection.scopes import node_label
from onnxloom.passes.prune import prune
from onnxloom.values import Tensor, TensorType, Value, is_float

# Past this, an error is float32's own rounding.
_EXACT_DB = 100.0


@dataclass(frozen=True)
class Layer:
    """The nodes from one paired value to the next, `name`. Signal-to-noise ratios are in dB, so lower is worse."""

    node: str
    operator: str
    name: str
    own_db: float
    inherited_db: float
    total_db: float
    # Of the value in the first model, which a page shows.
    shown_as: str = field(repr=False)

    def cells(self) -> tuple[str, ...]:
        return self.node, self.operator, *map(decibels, (self.own_db, self.inherited_db, self.total_db))


def decibels(ratio: float) -> str:
    return "exact" if ratio == math.inf else f"{ratio:.1f}"


def signal_to_noise(exact: Value, other: Value) -> float | None:
    """In dB, over the elements that are finite in `exact`. None unless both are floats of one shape."""
    if not (_alike(exact, other) and is_float(exact.dtype) and exact.size):
        return None
    exact, other = exact.astype(np.float64), other.astype(np.float64)
    with np.errstate(all="ignore"):
        signal, noise = np.square(exact[np.isfinite(exact)]).sum(), np.square(absolute_errors(exact, other)).sum()
        return float(10 * np.log10(signal / noise)) if noise else math.inf


def run_on_others_values(
    engine: str,
    model: Model,
    feeds: Mapping[str, Value],
    ours: Mapping[str, Value],
    theirs: Mapping[str, Value],
    replaced: Collection[str],
) -> dict[str, Value] | None:
    """Each of `ours` again, where a node reads `theirs` for the names `replaced`. None if those make a node fail."""
    graph, names = model.graph, Names(model.graph)
    given = {n: theirs[n].astype(ours[n].dtype) for n in replaced if _alike(ours[n], theirs[n])}
    written = {name: names.fresh(name) for name in given if name in graph.producers}
    nodes = tuple(replace(node, outputs=tuple(written.get(n, n) for n in node.outputs)) for node in graph.nodes)
    added = (ValueInfo(name, TensorType(given[name].dtype, given[name].shape)) for name in written)
    asked = {name: written.get(name, name) for name in ours if name in graph.producers}
    outputs = tuple(map(ValueInfo, asked.values()))
    cut = prune(replace(graph, nodes=nodes, inputs=(*graph.inputs, *added), outputs=outputs))
    # Both of this project's engines would serve, and NumPy has nothing to compile.
    engine = "numpy" if engine == "compiled" else engine
    try:
        results = run_on(engine, replace(model, graph=cut), list(asked.values()), {**feeds, **given})
    except OnnxLoomError:
        return None
    return {**ours, **dict(zip(asked, results, strict=True))}


def ranked_layers(
    engine: str,
    model: Model,
    feeds: Mapping[str, Value],
    exact: Mapping[str, Value],
    other: Mapping[str, Value],
    shown_as: Mapping[str, str],
) -> list[Layer]:
    """The layers of `model` that add an error, the worst first. The mappings go by its names."""
    local, layers = run_on_others_values(engine, model, feeds, exact, other, exact), []
    for name, value in (local or {}).items():
        ratios = [
            signal_to_noise(*pair) for pair in ((value, other[name]), (exact[name], value), (exact[name], other[name]))
        ]
        own, inherited, total = (math.inf if ratio is None else ratio for ratio in ratios)
        if own < _EXACT_DB:
            layers.append(Layer(*_described(model.graph, name, exact), name, own, inherited, total, shown_as[name]))
    return sorted(layers, key=lambda layer: layer.own_db)


def _described(graph: Graph, name: str, paired: Collection[str]) -> tuple[str, str]:
    """The node that names the layer, which is the one with its weights, and the layer's operators."""
    nodes, pending = dict[Node, None](), [name]
    while pending:
        if (node := graph.producers.get(pending.pop())) and node not in nodes and not node.is_op("Constant"):
            nodes[node] = None
            pending += (read for read in node.reads if read not in paired)
    if not nodes:
        return name, "input"
    ordered = list(reversed(nodes))
    main = next((node for node in ordered if not graph.initializers.keys().isdisjoint(node.inputs)), ordered[0])
    operators = list(dict.fromkeys(node.op_type for node in ordered))
    return node_label(main), "+".join(operators[:3]) + "+..." * (len(operators) > 3)


def _alike(one: Value, other: Tensor) -> bool:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.shape == other.shape):
        return False
    return bool(one.dtype == other.dtype) or (is_float(one.dtype) and is_float(other.dtype))
