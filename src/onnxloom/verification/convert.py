"""`convert`: writes an estimator as a file, and gives it back only if it verifies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import scipy.sparse

from onnxloom.converting.estimator import METHODS, Step, as_matrix, call, checked_steps, parts_within
from onnxloom.converting.inputs import Table, empty_texts
from onnxloom.converting.model import ties_in, write_model
from onnxloom.converting.ties import Ties
from onnxloom.converting.trees.libraries import is_a
from onnxloom.errors import FeedError, ModelError, quoted
from onnxloom.reports import counted, number
from onnxloom.tables.columns.matching import ColumnNames
from onnxloom.tables.columns.stored import store_refused
from onnxloom.values import Tensor
from onnxloom.verification.answers import gaps, refusal
from onnxloom.verification.data import Data
from onnxloom.verification.export import Export
from onnxloom.verification.made_up import Probe, findings_of, mixed, probes
from onnxloom.verification.objectives import record_of
from onnxloom.verification.refused_cells import refused_cells
from onnxloom.verification.seams import unlike
from onnxloom.verification.training_record import store_record
from onnxloom.verification.trial import SAMPLE_ROWS, Trial, spread
from onnxloom.verification.verify import check_tolerances, checked_data

_ROWS_AT_ONCE = 4000
_NEAR_TIES = (
    "It has neighbours there that are equally near but for rounding, as is rarer in float64 and scaled columns."
)
_ALLOW_TIES = "If any of the tied neighbours will do, pass allow_ties=True, or --allow-ties to the command."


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
    data = checked_data(table, keep, steps, takes_maps=False)
    sample = (data if _needs_every_row(steps) else data.take(spread(len(data)))).for_estimator()
    is_numeric = scipy.sparse.issparse(sample) or (isinstance(sample, np.ndarray) and sample.dtype.kind in "fiub")
    whole = Table(sample, [] if is_numeric else data.vectors(), data.columns)
    try:
        method = next(method for method in METHODS if hasattr(steps[-1].estimator, method))
        call(estimator, method, sample.copy())
    except Exception as error:
        if empty := empty_texts(estimator, whole):
            name = quoted(whole.columns[min(empty)].name)
            raise FeedError(f"{refusal(error)} The column {name} of text has only gaps in the table.") from error
        raise refusal(error) from error
    proto, conversion = write_model(estimator, whole)
    if conversion.lacks:
        raise ModelError(conversion.lacks[0])
    store_record(proto, record_of(steps[-1].estimator))
    trial = Trial.begin(Export.of(proto), steps, data, atol, rtol)

    def check(tried: Trial, rows: Tensor, where: Callable[[Tensor], str]) -> None:
        """`rows` are those that differ."""
        ties_of = partial(_ties, estimator, whole, len(conversion.ties))
        if allow_ties and len(rows) and conversion.ties:
            rows = rows[~np.any([ties.near for ties in ties_of(tried.data.take(rows))], 0)]
        elif not allow_ties and any(ties.why for ties in conversion.ties):
            # Even if the estimator has picked as the file does, here and now.
            for ties in ties_of(tried.data):
                if len(tied := np.flatnonzero(ties.unsettled)):
                    raise ModelError(
                        f"Cannot convert {ties.step}, because its answer hangs on the choice among neighbours that "
                        f"are equally near {where(tied)}. {ties.why}. {_ALLOW_TIES}"
                    )
        if len(rows):
            raise _refusal(estimator, whole, tried.data, rows, where(rows) + _by_how_much(tried, rows))

    check(trial, trial.differing, partial(_on_given_rows, trial))
    # Where a step rounds its last bit otherwise, a value that is made to lie on a threshold may go either way.
    split = (node.input[0] for node in proto.graph.node if node.op_type.startswith("TreeEnsemble"))
    for probe in probes(trial, thresholds=conversion.writer.inexact.isdisjoint(split)):
        if probe.fails:
            raise _refusal(
                estimator, whole, probe.trial.data, probe.differing, _on_made_up_rows(probe, probe.differing)
            )
        check(probe.trial, probe.differing, partial(_on_made_up_rows, probe))
    if other := mixed(trial):
        check(other, other.differing, partial(_on_mixed_rows, other))
    store_refused(proto, refused_cells(estimator, method, data, conversion.inputs))
    return proto


def _needs_every_row(steps: Sequence[Step]) -> bool:
    """CatBoost's categories are spelled in the table alone."""
    parts = (part for step in steps for part in parts_within(step.estimator))
    return any(
        is_a(part, "catboost", "CatBoost") and part.is_fitted() and part.get_cat_feature_indices() for part in parts
    )


def _by_how_much(trial: Trial, rows: Tensor) -> str:
    return f", by up to {number(float(gaps(trial.got.scores[rows], trial.want.scores[rows]).max()), 3)}"


def _on_given_rows(trial: Trial, rows: Tensor) -> str:
    return f"on {len(rows):,} of {counted(len(trial.data), 'row')}, first on row {rows[0]}"


def _on_made_up_rows(probe: Probe, rows: Tensor) -> str:
    found = next(findings_of(probe._replace(differing=rows)))
    return f"if the column {quoted(found.column)} held {found.value} ({found.kind})"


def _on_mixed_rows(trial: Trial, rows: Tensor) -> str:
    return f"on {len(rows):,} of {counted(len(trial.data), 'row')} that mix the table's cells"


def _ties(estimator: Any, whole: Table, count: int, data: Data) -> list[Ties]:
    blocks = np.array_split(np.arange(len(data)), -(-len(data) // _ROWS_AT_ONCE))
    found = [ties_in(estimator, whole._replace(sample=data.take(b).for_estimator()), count) for b in blocks]
    return [
        parts[0]._replace(near=np.hstack([p.near for p in parts]), unsettled=np.hstack([p.unsettled for p in parts]))
        for parts in zip(*found, strict=True)
    ]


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
    has_ties = any(ties.near.any() for ties in conversion.ties)
    hint = f" {_NEAR_TIES} {_ALLOW_TIES}" if has_ties else ""
    return ModelError(f"Cannot convert {step}, because the file would differ from the estimator {why}.{hint}")
