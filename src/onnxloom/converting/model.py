"""The whole file: inputs from the table's columns, the steps, and outputs from the last step's methods."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnxloom.converting.arithmetic import looked_up
from onnxloom.converting.conversion import PREDICTORS, Conversion, rule_for
from onnxloom.converting.estimator import Step, as_matrix, call, is_classifier, plain_classes, steps_of
from onnxloom.converting.features import Column, Features, float_type, gap_in, holds_text, is_gap
from onnxloom.converting.rules import composition, forests
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.trees.libraries import is_a, rounds_its_input
from onnxloom.converting.trees.writing import fits_classifier, forest_classes
from onnxloom.converting.writer import FLOAT32, FLOAT64, INT64, ML_OPSET, OPSET, Matrix, Writer
from onnxloom.errors import FeedError, quoted
from onnxloom.graph.element_types import code_of
from onnxloom.graph.load import load_model
from onnxloom.graph.model import MICROSOFT, ML
from onnxloom.graph.save import to_proto
from onnxloom.passes.prune import prune
from onnxloom.tables.columns.stored import StoredColumn, store_columns
from onnxloom.values import STRING, Tensor
from onnxloom.version import __version__

_IR_VERSION = 10
_OUTPUTS = ("label", "probabilities", "scores", "prediction", "features")
_SCORES = {"predict_proba": "probabilities", "decision_function": "scores", "transform": "scores"}


class Table(NamedTuple):
    """`sample` is some rows as the estimator takes them. `cells` has each whole column, unless all are numbers.

    `columns` is empty if they have no names.
    """

    sample: Any
    cells: Sequence[Tensor]
    columns: Sequence[StoredColumn]


def write_model(estimator: Any, table: Table) -> tuple[onnx.ModelProto, Conversion]:
    conversion = Conversion(writer := Writer("_", [column.name for column in table.columns]))
    inputs, features = _inputs(writer, steps_of(estimator)[0].estimator, table)
    outputs = []
    for name, matrix in _outputs(conversion, estimator, features).items():
        is_vector = name == "label" and matrix.width == 1
        shape = [writer.constant([-1], INT64)] if is_vector else []
        writer.nodes.append(helper.make_node("Reshape" if is_vector else "Identity", [matrix.name, *shape], [name]))
        outputs.append(_declared(name, matrix, is_vector))
    declared = [_declared(matrix.name, matrix) for matrix in inputs]
    proto = _model(helper.make_graph(writer.nodes, type(estimator).__name__, declared, outputs, writer.constants))
    if table.columns:
        store_columns(proto, {matrix.name: [table.columns[p] for p in places] for matrix, places in inputs.items()})
    return proto, conversion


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


def _inputs(writer: Writer, first: Any, table: Table) -> tuple[dict[Matrix, list[int]], Features]:
    """Numbers alone are one matrix. With text among them, each column is an input. Also gives each input's columns."""
    count = int(np.prod(np.shape(table.sample)[1:]))
    used = list(range(count))
    if table.columns and is_a(first, "sklearn", "ColumnTransformer"):
        used = sorted({place for _, _, places, _ in composition.branches(first) for place in places})
    coded = {place for place, column in enumerate(table.columns) if column.categories is not None}
    texts = {place for place in used if table.cells and place not in coded and _is_text(table, place)}
    has_categories = is_a(first, "catboost", "CatBoost") and first.get_cat_feature_indices()
    is_narrow = rounds_its_input(first) and not has_categories
    columns, inputs = dict[int, Column](), dict[Matrix, list[int]]()
    if not texts:
        sample = table.sample.iloc[:, used] if hasattr(table.sample, "iloc") else table.sample
        matrix = Matrix(writer, "X", FLOAT32 if is_narrow else float_type(sample), len(used))
        inputs[matrix] = used
        columns = {place: Column(matrix, number, is_coded=place in coded) for number, place in enumerate(used)}
    for place in used if texts else ():
        name = table.columns[place].name if table.columns else f"x{place}"
        dtype = STRING if place in texts else FLOAT32 if table.cells[place].dtype == FLOAT32 else FLOAT64
        matrix = Matrix(writer, writer.fresh("input") if name in _OUTPUTS or not name else name, dtype, 1)
        inputs[matrix] = [place]
        columns[place] = Column(matrix, 0, gap_in(table.cells[place]) if place in texts else np.nan, place in coded)
    # No step reads the other columns.
    return inputs, Features([columns.get(place, columns[used[0]]) for place in range(count)], table.sample)


def _is_text(table: Table, place: int) -> bool:
    cells = table.cells[place]
    if holds_text(cells):
        return True
    others = (cell for cell in cells.tolist() if not is_gap(cell)) if cells.dtype.kind == "O" else ()
    if cells.dtype.kind in "mMcS" or not all(hasattr(cell, "__float__") for cell in others):
        name = table.columns[place].name if table.columns else place
        raise FeedError(f"The column {quoted(name)} holds neither numbers nor text, which are all that a file takes.")
    return False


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
    return {_SCORES[methods[0]]: conversion.answer(last.estimator, methods[0], x, last.name)}


def _classified(conversion: Conversion, last: Step, x: Features) -> dict[str, Matrix]:
    with conversion.within(str(last)):
        if isinstance(last.estimator.classes_, list):
            raise UnreadableError("it has several sets of classes")
        classes = plain_classes(last.estimator)
        has_one_label = as_matrix(call(last.estimator, "predict", x.sample)).shape[1] == 1
        if has_one_label and rule_for(PREDICTORS, last.estimator) is forests.trees:
            forest, features = forests.prepared(last.estimator, x)
            # A booster's raw sums are no probabilities, which the node would take them for.
            is_raw = forest.link == "identity" and not is_a(
                last.estimator, "sklearn", "ForestClassifier", "BaseDecisionTree"
            )
            if fits_classifier(forest, len(classes)) and not is_raw:
                return dict(zip(("label", "probabilities"), forest_classes(features, forest, classes), strict=True))
    scores = _scores(conversion, last, x)
    places = conversion.answer(last.estimator, "predict", x, last.name)
    return {"label": looked_up(classes, places) if has_one_label else places, **scores}
