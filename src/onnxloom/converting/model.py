"""The whole file: inputs from the table's columns, the steps, and outputs from the last step's methods."""

from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from onnxloom.converting.arithmetic import looked_up
from onnxloom.converting.conversion import Conversion
from onnxloom.converting.estimator import Step, as_matrix, call, has_labels, is_classifier, plain_classes, steps_of
from onnxloom.converting.features import Features
from onnxloom.converting.inputs import Table, read_inputs, stored, with_dates
from onnxloom.converting.rules import forests
from onnxloom.converting.ties import Ties
from onnxloom.converting.tracing.calls import TextIsDatesError
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.trees.libraries import is_a
from onnxloom.converting.trees.writing import counts_votes, fits_classifier, forest_classes, most_voted
from onnxloom.converting.writer import FLOAT64, INT64, ML_OPSET, OPSET, Matrix, Writer
from onnxloom.graph.element_types import code_of
from onnxloom.graph.load import load_model
from onnxloom.graph.model import MICROSOFT, ML
from onnxloom.graph.save import to_proto
from onnxloom.passes.prune import prune
from onnxloom.tables.columns.stored import store_columns
from onnxloom.version import __version__

_IR_VERSION = 10
_SCORES = {"predict_proba": "probabilities", "decision_function": "scores", "transform": "scores"}


def write_model(estimator: Any, table: Table) -> tuple[onnx.ModelProto, Conversion]:
    conversion = Conversion(writer := Writer("_", [column.name for column in table.columns]))
    inputs, features = read_inputs(writer, estimator, table)
    try:
        results = _outputs(conversion, estimator, features)
    except TextIsDatesError as error:
        return write_model(estimator, with_dates(table, inputs.get(error.matrix)))
    outputs = []
    for name, matrix in results.items():
        is_vector = name == "label" and matrix.width == 1
        shape = [writer.constant([-1], INT64)] if is_vector else []
        writer.nodes.append(helper.make_node("Reshape" if is_vector else "Identity", [matrix.name, *shape], [name]))
        outputs.append(_declared(name, matrix, is_vector))
    read = {name for node in writer.nodes for name in node.input}
    inputs = {matrix: places for matrix, places in inputs.items() if matrix.name in read or not table.columns}
    conversion.inputs = {matrix.name: places for matrix, places in inputs.items()}
    declared = [_declared(matrix.name, matrix) for matrix in inputs]
    proto = _model(helper.make_graph(writer.nodes, type(estimator).__name__, declared, outputs, writer.constants))
    if table.columns:
        store_columns(proto, {matrix.name: stored(table, features, places) for matrix, places in inputs.items()})
    return proto, conversion


def ties_in(estimator: Any, table: Table, count: int) -> list[Ties]:
    """The sample's, in the first `count` steps that pick neighbours. What follows those is not written."""
    conversion, steps = Conversion(Writer("_", ())), steps_of(estimator)
    inputs, x = read_inputs(conversion.writer, estimator, table)
    try:
        for step in steps[:-1]:
            x = conversion.transformed(step.estimator, x, step.name)
            if len(conversion.ties) >= count:
                return conversion.ties
    except TextIsDatesError as error:
        return ties_in(estimator, with_dates(table, inputs.get(error.matrix)), count)
    return write_model(estimator, table)[1].ties


def _model(graph: onnx.GraphProto) -> onnx.ModelProto:
    """Without what no output needs, such as the columns that a selector drops."""
    domains, versions = {"", *(node.domain for node in graph.node)}, {"": OPSET, ML: ML_OPSET, MICROSOFT: 1}
    opsets = [helper.make_opsetid(domain, versions.get(domain, 1)) for domain in sorted(domains)]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    proto.producer_name, proto.producer_version = "onnxloom", __version__
    model = load_model(proto)
    return to_proto(replace(model, graph=prune(model.graph)))


def _declared(name: str, matrix: Matrix, is_vector: bool = False) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, code_of(matrix.dtype), ["N"] if is_vector else ["N", matrix.width])


def _outputs(conversion: Conversion, estimator: Any, x: Features) -> dict[str, Matrix]:
    last = steps_of(estimator)[-1]
    if not hasattr(last.estimator, "predict"):
        features = conversion.transformed(estimator, x)
        with conversion.within(str(last)):
            return {"features": features.numbers()}
    x = conversion.before_last(estimator, x)
    if is_classifier(last.estimator):
        return _classified(conversion, last, x)
    prediction = conversion.answer(last.estimator, "predict", x, last.name)
    if prediction.dtype.kind == "f":
        return {"prediction": prediction}
    # A cluster's number, or an outlier's sign.
    return {"label": prediction.astype(INT64), **_scores(conversion, last, x)}


def _scores(conversion: Conversion, last: Step, x: Features) -> dict[str, Matrix]:
    methods = [method for method in _SCORES if hasattr(last.estimator, method)]
    if not methods or (methods[0] == "transform" and is_classifier(last.estimator)):
        return {}
    scores = conversion.answer(last.estimator, methods[0], x, last.name)
    # Only floats are verified as scores.
    return {_SCORES[methods[0]]: scores if scores.dtype.kind == "f" else scores.astype(FLOAT64)}


def _classified(conversion: Conversion, last: Step, x: Features) -> dict[str, Matrix]:
    if has_labels(last.estimator):
        labels = conversion.answer(last.estimator, "predict", x, last.name)
        return {"label": labels, **_scores(conversion, last, x)}
    with conversion.within(str(last)):
        if isinstance(last.estimator.classes_, list):
            raise UnreadableError("it has several sets of classes, and not all are 0 and 1")
        classes = plain_classes(last.estimator)
        has_one_label = as_matrix(call(last.estimator, "predict", x.sample)).shape[1] == 1
        if has_one_label and forests.is_plain_forest(last.estimator):
            forest, features = forests.prepared(conversion, last.estimator, x)
            # A booster's raw sums are no probabilities, which the node would take them for.
            is_raw = forest.link == "identity" and not is_a(
                last.estimator, "sklearn", "ForestClassifier", "BaseDecisionTree"
            )
            if fits_classifier(forest, len(classes)) and not is_raw:
                labels, probabilities = forest_classes(features, forest, classes)
                if counts_votes(forest):
                    labels = looked_up(classes, most_voted(probabilities, forest))
                return {"label": labels, "probabilities": probabilities}
    scores = _scores(conversion, last, x)
    places = conversion.answer(last.estimator, "predict", x, last.name)
    return {"label": looked_up(classes, places) if has_one_label else places, **scores}
