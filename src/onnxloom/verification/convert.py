"""`convert`: writes an estimator as a file, and gives it back only if it verifies."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import scipy.sparse

from onnxloom.converting.estimator import METHODS, Step, as_matrix, call, checked_steps, parts_within
from onnxloom.converting.inputs import Table
from onnxloom.converting.model import write_model
from onnxloom.converting.ties import NEAR_TIE
from onnxloom.converting.trees.libraries import is_a
from onnxloom.errors import ModelError, quoted
from onnxloom.reports import counted, number
from onnxloom.tables.columns.matching import ColumnNames
from onnxloom.values import Tensor
from onnxloom.verification.answers import gaps, refusal
from onnxloom.verification.data import Data
from onnxloom.verification.export import Export
from onnxloom.verification.made_up import Probe, findings_of, mixed, probes
from onnxloom.verification.objectives import record_of
from onnxloom.verification.seams import unlike
from onnxloom.verification.training_record import store_record
from onnxloom.verification.trial import SAMPLE_ROWS, Trial, spread
from onnxloom.verification.verify import check_tolerances, checked_data

# The share of made-up rows on which a tie among neighbours may be settled otherwise than scikit-learn does.
_RARE_TIES = 0.01
_MARGIN_ROWS = 2000
_TIES_ADVICE = (
    "If any of those will do, pass allow_ties=True, or --allow-ties to the command. "
    'A file does follow the choice of KNeighbors with algorithm="kd_tree".'
)


def convert(
    estimator: Any,
    table: Any,
    *,
    keep: ColumnNames | None = (),
    atol: float | None = None,
    rtol: float | None = None,
    allow_ties: bool = False,
) -> onnx.ModelProto:
    """A standard ONNX model that gives the fitted `estimator`'s answers.

    `estimator` is a scikit-learn, LightGBM, XGBoost or CatBoost model or pipeline. `table` is what it was fitted on,
    or rows like it, less the `keep` columns. The model is verified on those rows, and on others with gaps and new
    categories, within `atol` and `rtol` as in `verify`. Raises ModelError, naming the step, if it would differ.
    With `allow_ties`, it may pick others than scikit-learn does among neighbours that are equally near.
    """
    check_tolerances(atol, rtol)
    steps = checked_steps(estimator)
    data = checked_data(table, keep, steps[0].estimator, takes_maps=False)
    sample = (data if _needs_every_row(steps) else data.take(spread(len(data)))).for_estimator()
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

    def check(tried: Trial, rows: Tensor, why: Callable[[Tensor], str], excuses_ties: bool = True) -> None:
        if len(rows) and conversion.margins and excuses_ties:
            rows = rows[_margins(estimator, whole, tried.data.take(rows)) >= NEAR_TIE]
        if len(rows):
            raise _refusal(estimator, whole, tried.data, rows, why(rows))

    check(trial, trial.differing, partial(_on_given_rows, trial), allow_ties)
    # Where a step rounds its last bit otherwise, a value that is made to lie on a threshold may go either way.
    split = (node.input[0] for node in proto.graph.node if node.op_type.startswith("TreeEnsemble"))
    for probe in probes(trial, thresholds=conversion.writer.inexact.isdisjoint(split)):
        if not (probe.fails and conversion.refusals):
            check(probe.trial, probe.differing, partial(_on_made_up_rows, probe))
    if other := mixed(trial):
        rows = other.differing
        check(other, rows, partial(_on_mixed_rows, other), allow_ties or len(rows) <= _RARE_TIES * len(other.data))
        if len(rows) and not allow_ties:
            warnings.warn(
                "The file picks others than scikit-learn does among neighbours that are equally near, "
                f"{_on_mixed_rows(other, rows)}. It agrees on all the table's own rows.",
                stacklevel=2,
            )
    for message in dict.fromkeys(conversion.refusals):
        warnings.warn(message, stacklevel=2)
    return proto


def _needs_every_row(steps: Sequence[Step]) -> bool:
    """CatBoost's categories are spelled in the table alone."""
    parts = (part for step in steps for part in parts_within(step.estimator))
    return any(
        is_a(part, "catboost", "CatBoost") and part.is_fitted() and part.get_cat_feature_indices() for part in parts
    )


def _on_given_rows(trial: Trial, rows: Tensor) -> str:
    largest = number(float(gaps(trial.got.scores[rows], trial.want.scores[rows]).max()), 3)
    return f"on {len(rows):,} of {counted(len(trial.data), 'row')}, first on row {rows[0]}, by up to {largest}"


def _on_made_up_rows(probe: Probe, rows: Tensor) -> str:
    found = next(findings_of(probe._replace(differing=rows)))
    return f"if the column {quoted(found.column)} held {found.value} ({found.kind})"


def _on_mixed_rows(trial: Trial, rows: Tensor) -> str:
    return f"on {len(rows):,} of {counted(len(trial.data), 'row')} that mix the table's cells"


def _margins(estimator: Any, whole: Table, data: Data) -> Tensor:
    """How far each row is from a tie among neighbours."""
    blocks = np.array_split(np.arange(len(data)), -(-len(data) // _MARGIN_ROWS))
    found = [write_model(estimator, whole._replace(sample=data.take(b).for_estimator()))[1].margins for b in blocks]
    return np.hstack(found).min(0)


def _refusal(estimator: Any, whole: Table, data: Data, rows: Tensor, why: str) -> ModelError:
    """Writes the model again beside the differing rows, to find the first step whose result is not the estimator's."""
    data = data.take(rows[:SAMPLE_ROWS])
    proto, conversion = write_model(estimator, whole._replace(sample=data.for_estimator()))
    export, written = Export.of(proto), {name for node in proto.graph.node for name in node.output}
    step = str(checked_steps(estimator)[-1])
    for checkpoint in conversion.checkpoints:
        columns = checkpoint.features.columns
        places = [
            n
            for n, column in enumerate(columns)
            if not (column.is_text or column.is_time) and column.matrix.name in written
        ]
        if places:
            values = export.run(list({columns[n].matrix.name for n in places}), data)
            got = np.column_stack([values[columns[n].matrix.name][:, columns[n].place] for n in places])
            if unlike(got, as_matrix(checkpoint.features.sample)[:, places]).any():
                step = checkpoint.step
                break
    has_ties = any((margins < NEAR_TIE).any() for margins in conversion.margins)
    hint = f" It has neighbours there that are equally near. {_TIES_ADVICE}" if has_ties else ""
    return ModelError(f"Cannot convert {step}, because the file would differ from the estimator {why}.{hint}")
