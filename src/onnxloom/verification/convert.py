"""`convert`: writes an estimator as a file, and gives it back only if it verifies."""

from typing import Any

import numpy as np
import onnx
import scipy.sparse

from onnxloom.converting.estimator import METHODS, as_matrix, call, checked_steps, parts_within
from onnxloom.converting.model import Table, write_model
from onnxloom.converting.trees.libraries import is_a
from onnxloom.errors import ModelError, quoted
from onnxloom.reports import counted, number
from onnxloom.tables.columns.matching import ColumnNames
from onnxloom.values import Tensor
from onnxloom.verification.answers import gaps, refusal
from onnxloom.verification.data import Data
from onnxloom.verification.export import Export
from onnxloom.verification.made_up import findings_of, mixed, probes
from onnxloom.verification.objectives import record_of
from onnxloom.verification.seams import unlike
from onnxloom.verification.training_record import store_record
from onnxloom.verification.trial import SAMPLE_ROWS, Trial, spread
from onnxloom.verification.verify import check_tolerances, checked_data


def convert(
    estimator: Any, table: Any, *, keep: ColumnNames | None = (), atol: float | None = None, rtol: float | None = None
) -> onnx.ModelProto:
    """A standard ONNX model that gives the fitted `estimator`'s answers.

    `estimator` is a scikit-learn, LightGBM, XGBoost or CatBoost model or pipeline. `table` is what it was fitted on,
    or rows like it, less the `keep` columns. The model is verified on those rows, and on others with gaps and new
    categories, within `atol` and `rtol` as in `verify`. Raises ModelError, naming the step, if it would differ.
    """
    check_tolerances(atol, rtol)
    steps = checked_steps(estimator)
    data = checked_data(table, keep, steps[0].estimator, takes_maps=False)
    sample = data.take(spread(len(data))).for_estimator()
    try:
        method = next(method for method in METHODS if hasattr(steps[-1].estimator, method))
        call(estimator, method, sample.copy())
    except Exception as error:
        raise refusal(error) from error
    is_numeric = scipy.sparse.issparse(sample) or (isinstance(sample, np.ndarray) and sample.dtype.kind in "fiub")
    whole = Table(sample, [] if is_numeric else data.vectors(), data.columns)
    proto, conversion = write_model(estimator, whole)
    store_record(proto, record_of(steps[-1].estimator))
    trial = Trial.begin(Export.of(proto), steps, data, atol, rtol)
    if len(rows := trial.differing):
        largest = number(float(gaps(trial.got.scores, trial.want.scores).max()), 3)
        why = f"on {len(rows):,} of {counted(len(data), 'row')}, first on row {rows[0]}, by up to {largest}"
        raise _refusal(estimator, whole, data, rows, why)
    # Where a step rounds its last bit otherwise, a value that is made to lie on a threshold may go either way.
    split = (node.input[0] for node in proto.graph.node if node.op_type.startswith("TreeEnsemble"))
    for probe in probes(trial, thresholds=conversion.writer.inexact.isdisjoint(split)):
        for found in findings_of(probe):
            why = f"if the column {quoted(found.column)} held {found.value} ({found.kind})"
            raise _refusal(estimator, whole, probe.trial.data, probe.differing, why)
    if (other := mixed(trial)) and len(rows := other.differing):
        why = f"on {len(rows):,} of {counted(len(other.data), 'row')} that mix the table's cells"
        raise _refusal(estimator, whole, other.data, rows, why)
    return proto


def _refusal(estimator: Any, whole: Table, data: Data, rows: Tensor, why: str) -> ModelError:
    """Writes the model again beside the differing rows, to find the first step whose result is not the estimator's."""
    data = data.take(rows[:SAMPLE_ROWS])
    proto, conversion = write_model(estimator, whole._replace(sample=data.for_estimator()))
    export, written = Export.of(proto), {name for node in proto.graph.node for name in node.output}
    step = str(checked_steps(estimator)[-1])
    for checkpoint in conversion.checkpoints:
        columns = checkpoint.features.columns
        places = [n for n, column in enumerate(columns) if not column.is_text and column.matrix.name in written]
        if places:
            values = export.run(list({columns[n].matrix.name for n in places}), data)
            got = np.column_stack([values[columns[n].matrix.name][:, columns[n].place] for n in places])
            if unlike(got, as_matrix(checkpoint.features.sample)[:, places]).any():
                step = checkpoint.step
                break
    has_ties = any(is_a(part, "sklearn", "KNeighborsMixin", "KNNImputer") for part in parts_within(estimator))
    hint = " Among neighbours that are equally near, scikit-learn's choice follows no rule." if has_ties else ""
    return ModelError(f"Cannot convert {step}, because the file would differ from the estimator {why}.{hint}")
