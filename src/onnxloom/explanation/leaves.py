"""Whatever follows from one tree's leaf alone is a tree too, and so has exact values.

Isolation forests, and forests with several sets of classes, are exported as a node for each tree that gives the number
of its leaf, and then nodes that look up what the leaf holds.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxloom.errors import OnnxLoomError
from onnxloom.explanation.running import Feeds, Runner
from onnxloom.graph.builder import GraphBuilder, Names, make_attribute
from onnxloom.graph.model import ML, Graph, Model, Node, ValueInfo
from onnxloom.kernels.ml.scores import read_transform
from onnxloom.passes.extract import with_nodes
from onnxloom.tables.batches import take_rows
from onnxloom.values import Tensor, TensorType


def with_leaves_looked_up(runner: Runner, output: str, sample: Feeds) -> Model:
    """The model with such nodes taken into the trees, and with the rows as the first axis of `output`."""
    model, graph = runner.model, runner.model.graph
    trees = {node.outputs[0]: node for node in graph.nodes if _leaf_outputs(node) is not None}
    if len(trees) < 2 or not (ends := _ends(graph, trees)):
        return model
    fed = {name: _leaf_outputs(trees[name]) for name in dict.fromkeys(ends.values())}
    inputs = tuple(ValueInfo(name, TensorType(np.asarray(leaves).dtype)) for name, leaves in fed.items())
    nodes = tuple(node for node in graph.nodes if fed.keys().isdisjoint(node.outputs))
    lookups = Runner(replace(model, graph=replace(graph, nodes=nodes, inputs=inputs, value_info=())), {}, 1, "numpy")
    try:
        tables = lookups.values(list(ends), {name: np.asarray(leaves) for name, leaves in fed.items()})
        firsts = lookups.values(list(ends), {name: np.asarray(leaves)[:1] for name, leaves in fed.items()})
    except OnnxLoomError:
        return model
    builder = GraphBuilder(model.opsets, Names(graph))
    for (name, tree), table, first in zip(ends.items(), tables, firsts, strict=True):
        if not _add_tree(builder, trees[tree], name, np.asarray(table), np.asarray(first)):
            return model
    graph = with_nodes(replace(graph, initializers={**graph.initializers, **builder.initializers}), builder.nodes)
    (one_row,) = runner.values([output], take_rows(sample, slice(1)))
    has_rows_second = np.ndim(one_row) == 3 and np.shape(one_row)[0] > np.shape(one_row)[1] == 1
    return replace(model, graph=_rows_first(graph, model, output) if has_rows_second else graph)


def _leaf_outputs(node: Node) -> Tensor | None:
    """For a node of one tree with one vote in each leaf: its first output for each leaf, as if each were a row."""
    is_classifier = node.is_op("TreeEnsembleClassifier", domain=ML)
    if not (is_classifier or node.is_op("TreeEnsembleRegressor", domain=ML)) or read_transform(node) != "NONE":
        return None
    own = {name: attribute.value for name, attribute in node.attributes.items()}
    kind = "class" if is_classifier else "target"
    if f"{kind}_weights" not in own or any(name.startswith("base_values") for name in own) or node.double_outputs:
        return None
    leaves, weights = own[f"{kind}_nodeids"], own[f"{kind}_weights"]
    if np.ptp(own["nodes_treeids"]) or not len(leaves) == len(set(leaves)) == list(own["nodes_modes"]).count("LEAF"):
        return None
    if not is_classifier:
        return np.asarray(weights, np.float32)[:, None] if own.get("n_targets") == 1 else None
    labels = own.get("classlabels_int64s", ())
    return np.asarray(labels, np.int64)[own["class_ids"]] if len(labels) > 2 and min(weights) > 0 else None


def _ends(graph: Graph, trees: dict[str, Node]) -> dict[str, str]:
    """The last values that follow from one tree alone, each with that tree's output."""
    sources: dict[str, str | None] = {name: None for name in graph.input_names if name not in graph.initializers}
    ends: dict[str, str] = {}

    def followers(node: Node) -> Iterator[tuple[str, str]]:
        return ((name, tree) for name in node.reads if (tree := sources.get(name)) and name not in trees)

    for node in graph.nodes:
        if not (read := {sources[name] for name in node.reads if name in sources}):
            continue
        source = read.pop() if len(read) == 1 else None
        sources |= {name: name if name in trees else source for name in node.outputs}
        if source is None:
            ends.update(followers(node))
    return ends


def _add_tree(builder: GraphBuilder, tree: Node, name: str, table: Tensor, first: Tensor) -> bool:
    """`table` is the value `name` for all leaves, and `first` for one. False if it has no row for each."""
    kind = "class" if tree.op_type == "TreeEnsembleClassifier" else "target"
    leaves = tree.attributes[f"{kind}_nodeids"].value
    sizes = enumerate(zip(table.shape, first.shape, strict=False))
    axis = next((axis for axis, pair in sizes if pair == (len(leaves), 1)), None)
    if axis is None or table.dtype != np.float32 or not np.array_equal(table.take([0], axis), first):
        return False
    rows, width = np.moveaxis(table, axis, 0), first.size
    votes = {
        "n_targets": width,
        "target_treeids": [int(tree.attributes["nodes_treeids"].value[0])] * rows.size,
        "target_nodeids": np.repeat(leaves, width).tolist(),
        "target_ids": list(range(width)) * len(leaves),
        "target_weights": rows.ravel().tolist(),
    }
    attributes = {key: value for key, value in tree.attributes.items() if key.startswith("nodes_")}
    attributes |= {key: make_attribute(value) for key, value in votes.items()}
    sums = builder.names.fresh("leaves")
    builder.nodes.append(
        replace(tree, op_type="TreeEnsembleRegressor", name=sums, outputs=(sums,), attributes=attributes)
    )
    shaped = builder.op("Reshape", sums, builder.constant([-1, *rows.shape[1:]], np.int64))
    order = [*range(1, axis + 1), 0, *range(axis + 1, rows.ndim)]
    builder.alias(builder.op("Transpose", shaped, perm=order), name)
    return True


def _rows_first(graph: Graph, model: Model, output: str) -> Graph:
    builder = GraphBuilder(model.opsets, Names(graph))
    writer, inner = graph.producers[output], builder.names.fresh(output)
    builder.nodes.append(replace(writer, outputs=tuple(inner if name == output else name for name in writer.outputs)))
    builder.alias(builder.op("Transpose", inner, perm=[1, 0, 2]), output)
    return with_nodes(replace(graph, outputs=(ValueInfo(output),), value_info=()), builder.nodes)
