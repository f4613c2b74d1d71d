"""A model made ready for training: its weights lifted to initializers, and the nodes that held them opened up."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from onnxloom.composites.facts import Facts
from onnxloom.composites.registry import Composite
from onnxloom.composites.tape import Tape
from onnxloom.errors import GradientError
from onnxloom.forests.table import TREE_OPERATORS
from onnxloom.graph.builder import GraphBuilder
from onnxloom.graph.model import ML, Graph, Model, Node, ValueInfo
from onnxloom.kernels.ml.linear import decode_linear
from onnxloom.kernels.registry import Kernel
from onnxloom.opset.functions import composites
from onnxloom.training.data.rows import Rows
from onnxloom.training.data.runner import BatchRunner, part_for
from onnxloom.training.loss.arithmetic import Arithmetic, builder_beside
from onnxloom.training.loss.trees import LEAF_ATTRIBUTES, Projection, leaf_scores, share_projection
from onnxloom.training.model.flow import downstream
from onnxloom.training.model.storage import TRAINABLE_ATTRIBUTES, lift, lifted_attributes
from onnxloom.values import TensorType


@dataclass
class Network:
    """`homes` names the initializer of each weight, and `projections` is keyed by those."""

    model: Model
    homes: dict[str, str]
    operators: dict[tuple[str, str], Kernel] = field(default_factory=dict)
    projections: dict[str, Projection] = field(default_factory=dict)


def open_network(model: Model, chosen: Collection[str], output: str, sample: Rows) -> Network:
    """The part of `model` that computes `output`. `sample` is a batch that it runs on."""
    lifted, homes = lift(model, chosen)
    graph = part_for(lifted.graph, [output])
    graph = replace(graph, initializers={**graph.initializers, **{h: lifted.graph.constant(h) for h in homes.values()}})
    network = Network(replace(lifted, graph=graph), homes)
    moving = downstream(graph.nodes, homes.values())
    opened = [n for n in graph.nodes if n.domain == ML and n.op_type in TRAINABLE_ATTRIBUTES and moving & {*n.outputs}]
    if not opened:
        return network
    values = BatchRunner(network.model, [node.inputs[0] for node in opened], "numpy").run_once(sample)
    types = {node: TensorType(x.dtype, (None, *x.shape[1:])) for node, x in zip(opened, values, strict=True)}
    builder = builder_beside(graph)
    for node in graph.nodes:
        if node not in types:
            builder.nodes.append(node)
        elif node.op_type in TREE_OPERATORS and node.inputs[0] in moving:
            raise _no_gradient(node, "a trained weight moves its input, and splits have no gradient")
        else:
            _open_node(node, types[node], builder, network)
    graph = replace(graph, nodes=tuple(builder.nodes), initializers={**graph.initializers, **builder.initializers})
    return replace(network, model=replace(lifted, graph=part_for(graph, [output])))


def _open_node(node: Node, input_type: TensorType, builder: GraphBuilder, network: Network) -> None:
    homes = lifted_attributes(node)
    votes = next((homes[key] for key in LEAF_ATTRIBUTES if key in homes), None)
    if votes and (projection := share_projection(node)):
        network.projections[votes] = projection
    if _has_mirrored_rows(node):
        network.projections |= dict.fromkeys(homes.values(), _mirrored)

    inputs = (ValueInfo(node.inputs[0], input_type),)
    weights = {home: network.model.graph.initializers[home] for home in homes.values()}
    tape = Tape(builder.opsets[""], builder.names, Facts(Graph((), inputs, (), weights), variables=weights))
    composite = composites.find(node)
    assert isinstance(composite, Composite)
    trained = {attribute: tape.var(home) for attribute, home in homes.items()}
    tape.replace(node, composite.expand(node, tape.vars(node.inputs), trained=trained))
    builder.initializers |= tape.initializers
    for part in tape.nodes:
        if part.op_type in TREE_OPERATORS:
            builder.alias(leaf_scores(builder, node, part.inputs[0], votes, network.operators), part.outputs[0])
        else:
            builder.nodes.append(part)


def _has_mirrored_rows(node: Node) -> bool:
    """Exporters store one score of two classes as the rows -w and w. A loss may read only one, and the label both."""
    if node.op_type != "LinearClassifier":
        return False
    table = decode_linear(node)
    rows = (table.coefficients, table.intercepts)
    return len(table.coefficients) == 2 and all(np.array_equal(values, -values[::-1]) for values in rows)


def _mirrored(calc: Arithmetic, values: str) -> str:
    rows = calc("Reshape", values, calc.integers([2, -1]))
    return calc("Reshape", calc("MatMul", np.array([[0.5, -0.5], [-0.5, 0.5]]), rows), calc.integers([-1]))


def _no_gradient(node: Node, reason: str) -> GradientError:
    return GradientError(f"The {node} has no gradient: {reason}.", node=node.name, operator=node.op_type)
