"""Finds the numbers that are explained: a model's output, or the scores before its link."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxloom.errors import ModelError, OnnxLoomError, listed, quoted
from onnxloom.explanation.running import Feeds, Runner
from onnxloom.forests.table import TREE_OPERATORS
from onnxloom.graph.builder import GraphBuilder, Names, make_attribute
from onnxloom.graph.model import ML, Graph, Model, Node
from onnxloom.kernels.ml.scores import TRANSFORMS, read_transform
from onnxloom.kernels.ml.trees import tree_head
from onnxloom.opset.schemas import attribute_value
from onnxloom.opset.traits import Trait, data_inputs, has_trait
from onnxloom.passes.zipmap import strip_zipmaps
from onnxloom.tables.batches import joined_runs, take_rows
from onnxloom.tables.writing.labels import Labels
from onnxloom.values import Tensor, TensorType, is_float

_OPSET = 19
_MOVED_ROWS = 4
_WITH_TRANSFORM = (*TREE_OPERATORS, "LinearClassifier", "LinearRegressor", "SVMClassifier")
# What exporters put after the last logistic or softmax, besides moves. Whether it changes the numbers is tried.
_AFTER_LINK = ("Normalizer", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "ReduceSum")
# Links other than a classifier's: the scale before each, its sign, and a test that the output follows from it.
_CURVES: dict[str, tuple[str, int, Callable[[Tensor, Tensor], bool]]] = {
    "EXP": ("log", 1, lambda z, scores: np.allclose(np.exp(z), scores, 1e-4, 0, equal_nan=True)),
    "EXPM1": ("log1p", 1, lambda z, scores: np.allclose(np.expm1(z), scores, 1e-4, 1e-6, equal_nan=True)),
    # An isolation forest's score is an offset less 2 to the power of minus the path's length.
    "ISOLATION": ("path-length", -1, lambda z, scores: bool(np.ptp(scores + np.exp2(z)) < 1e-5)),
}


class Target(NamedTuple):
    """The rows of the value `name`, times `mixing`. `outputs` names the columns of that product.

    `link` turns log-odds into probabilities: "LOGISTIC" or "SOFTMAX".
    """

    name: str
    mixing: Tensor
    outputs: tuple[int | str, ...]
    scale: str
    is_classifier: bool
    link: str = ""

    def of(self, runner: Runner, feeds: Feeds) -> Tensor:
        return self.mixed(runner.matrices([self.name], feeds)[self.name])

    def mixed(self, matrix: Tensor) -> Tensor:
        used = self.mixing.any(axis=1)
        return matrix[:, used].astype(np.float64) @ self.mixing[used]


def with_plain_outputs(model: Model) -> Model:
    """Without ZipMaps, and with the logistic or softmax of each ai.onnx.ml node as a node of its own."""
    graph = strip_zipmaps(model.graph, _OPSET)
    builder = GraphBuilder({"": _OPSET}, Names(graph))
    for node in graph.nodes:
        if node.is_op(*_WITH_TRANSFORM, domain=ML) and read_transform(node) in ("LOGISTIC", "SOFTMAX"):
            _add_apart(builder, node)
        elif node.is_op("Concat") and all(link and link.is_op("Exp") for link in map(graph.producers.get, node.inputs)):
            # Several targets, each with a log link of its own.
            logarithms = (graph.producers[name].inputs[0] for name in node.inputs)
            joined = builder.op("Concat", *logarithms, axis=attribute_value(node, "axis"))
            builder.alias(builder.op("Exp", joined), node.outputs[0])
        else:
            builder.nodes.append(node)
    graph = replace(graph, nodes=tuple(builder.nodes), initializers={**graph.initializers, **builder.initializers})
    return replace(model, graph=graph, opsets={"": _OPSET, **model.opsets}, ir_version=max(model.ir_version, 4))


def _add_apart(builder: GraphBuilder, node: Node) -> None:
    z, none = builder.names.fresh("scores"), make_attribute(0 if node.op_type == "TreeEnsemble" else "NONE")
    raw = replace(node, outputs=(*node.outputs[:-1], z), attributes={**node.attributes, "post_transform": none})
    builder.nodes.append(raw)
    if node.op_type == "TreeEnsembleClassifier" and tree_head(raw).pair_total:
        # With no transform, margins that are all positive are taken for probabilities.
        z = builder.op("Sub", z, builder.op("CastLike", builder.constant([1, 0], np.float32), z))
    scores = builder.op("Sigmoid", z) if read_transform(node) == "LOGISTIC" else builder.op("Softmax", z, axis=-1)
    builder.alias(scores, node.outputs[-1])


def choose_output(graph: Graph, labels: dict[str, Labels], output: str | None) -> str:
    """By default a classifier's probabilities, or else the first output of floats."""
    if output is not None:
        if not isinstance(output, str) or output not in graph.local_names:
            raise ModelError(f"The model has no output {quoted(output)}. Its outputs are {listed(graph.output_names)}.")
        return output
    types = {info.name: info.type for info in graph.outputs}
    floats = [name for name, t in types.items() if isinstance(t, TensorType) and t.dtype and is_float(t.dtype)]
    return next(iter([name for name in floats if name in labels] or floats or types))


def find_target(runner: Runner, output: str, labels: Labels, sample: Feeds) -> Target:
    links = list(_links(runner.model.graph, output))
    found = _varied(runner, [output, *(name for name, _ in links)], sample)
    if not is_float(found[output].dtype):
        raise ModelError(
            f"The output {quoted(output)} holds labels or whole numbers, and only scores can be explained. "
            "Name the model's probabilities or scores with `output`."
        )
    scores = found[output].astype(np.float64)
    width = scores.shape[1]
    sum_to_one = width > 1 and np.allclose(scores.sum(axis=1), 1, atol=1e-4) and bool((scores > -1e-6).all())
    is_classifier = len(labels) == width or sum_to_one
    names = labels if len(labels) == width else tuple(range(width))
    kept = slice(1, None) if is_classifier and width == 2 else slice(None)
    for name, transform in links:
        z = found[name].astype(np.float64)
        if transform in _CURVES:
            scale, sign, undoes = _CURVES[transform]
            if z.shape == scores.shape and not is_classifier and undoes(z, scores):
                return Target(name, sign * np.eye(width), names, scale, False)
            continue
        mixing = np.eye(z.shape[1])[:, kept if z.shape[1] == width else slice(None)]
        linked = TRANSFORMS[transform](z) @ mixing
        if linked.shape == scores[:, kept].shape and np.allclose(linked, scores[:, kept], 1e-4, 1e-6):
            mixing = np.array([[-1.0], [1.0]]) if transform == "SOFTMAX" and z.shape[1] == 2 else mixing
            return Target(name, mixing, names[kept], "log-odds", is_classifier, transform)
    scale = "probability" if sum_to_one else "output"
    return Target(output, np.eye(width)[:, kept], names[kept], scale, is_classifier)


def with_link(target: Target, graph: Graph, output: str) -> Target:
    links = {transform for name, transform in _links(graph, output) if name == target.name}
    return target._replace(link=links.pop()) if target.scale == "log-odds" and len(links) == 1 else target


def _varied(runner: Runner, names: list[str], sample: Feeds) -> dict[str, Tensor]:
    """The values for `sample`. One answer for all its rows would fit too many links, so then rows are added."""
    found = runner.matrices(names, sample)
    if (found[names[0]] != found[names[0]][0]).any():
        return found
    random, moved = np.random.default_rng(0), take_rows(sample, np.zeros(_MOVED_ROWS, int))
    for name, value in moved.items():
        if is_float(value.dtype):
            moved[name] = (value + random.random(value.shape)).astype(value.dtype)
    try:
        more = runner.matrices(names, moved)
    except OnnxLoomError:
        return found  # The numbers are codes, and the model refuses others.
    defined = (more[names[0]] == more[names[0]]).all(axis=1)
    return joined_runs([found, take_rows(more, defined)])


def _links(graph: Graph, output: str) -> Iterator[tuple[str, str]]:
    """The scores of the one link from which the output follows, if there is such, and which it is."""
    varying = {name for name in graph.input_names if name not in graph.initializers}
    for node in graph.nodes:
        varying.update(node.outputs if not varying.isdisjoint(node.reads) and not node.is_op("Shape") else ())
    ends, waiting = set[str](), {output}
    for node in reversed(graph.nodes):
        if reached := waiting.intersection(node.outputs):
            waiting -= reached
            if exp := _exp_of_expm1(graph, node):
                waiting.add(exp.outputs[0])
            elif node.op_type in _AFTER_LINK or has_trait(node, Trait.COPIES, Trait.MOVES):
                waiting |= varying.intersection(data_inputs(node))
            else:
                ends |= reached
    if len(ends) != 1 or waiting:
        return
    link = graph.producers[ends.pop()]
    if link.is_op("Sigmoid", "Softmax"):
        yield link.inputs[0], "LOGISTIC" if link.op_type == "Sigmoid" else "SOFTMAX"
    # Naive Bayes spells its softmax out.
    elif link.is_op("Exp") and (inner := graph.producers.get(link.inputs[0])) and inner.is_op("Sub", "LogSoftmax"):
        yield from [(inner.inputs[0], "SOFTMAX")] * (inner.inputs[0] in varying)
    if link.is_op("Exp"):
        yield link.inputs[0], "EXP"
        yield link.inputs[0], "EXPM1"
    elif link.is_op("Pow") and link.inputs[0] not in varying:
        yield link.inputs[1], "ISOLATION"


def _exp_of_expm1(graph: Graph, node: Node) -> Node | None:
    """For `where(abs(z) < small, a series, exp(z) - 1)`."""

    def behind(name: str, outer: str, inner: str) -> Node | None:
        first = graph.producers.get(name)
        second = graph.producers.get(first.inputs[0]) if first and first.is_op(outer) else None
        return second if second and second.is_op(inner) else None

    if not node.is_op("Where"):
        return None
    size, exp = behind(node.inputs[0], "Less", "Abs"), behind(node.inputs[2], "Sub", "Exp")
    return exp if size and exp and size.inputs == exp.inputs else None
