"""Each row's largest contributions, as a table."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from onnxloom.errors import OnnxLoomError, listed, quoted
from onnxloom.tables.writing.csv_text import as_text
from onnxloom.values import Tensor

if TYPE_CHECKING:
    from onnxloom.explanation.result import Explanation

_DIRECTIONS = {"both": np.abs, "up": np.positive, "down": np.negative}


def by_output(array: Tensor, rank: int) -> Tensor:
    """With an axis for the outputs, even if there is one."""
    return array if array.ndim == rank else array[..., None]


def reasons_table(explanation: Explanation, top: int, direction: str, of: int | str | None) -> pa.Table:
    if not (hasattr(top, "__index__") and top >= 1):
        raise OnnxLoomError(f"top must be a positive integer, not {top!r}.")
    if direction not in _DIRECTIONS:
        raise OnnxLoomError(f"direction must be one of {listed(_DIRECTIONS)}, not {quoted(direction)}.")
    rows, predictions = np.arange(len(explanation)), by_output(explanation.predictions, 2)
    chosen = _chosen_outputs(explanation, predictions, of)
    values, errors = (by_output(a, 3)[rows, :, chosen] for a in (explanation.values, explanation.standard_errors))
    columns = {}
    if explanation._is_classifier or len(explanation.output_names) > 1:
        kind = "class" if explanation._is_classifier else "target"
        columns[f"explained_{kind}"] = pa.array(explanation.output_names).take(chosen)
    columns["prediction"] = pa.array(predictions[rows, chosen])
    columns["base_value"] = pa.array(by_output(explanation.base_values, 2)[rows, chosen])
    # A column that makes the prediction NaN comes first.
    sizes = np.nan_to_num(_DIRECTIONS[direction](values), nan=np.inf)
    names = pa.array(explanation.feature_names, pa.string())
    for rank, players in enumerate(np.argsort(-sizes, axis=1, kind="stable")[:, :top].T, 1):
        absent = sizes[rows, players] <= 0
        columns[f"reason_{rank}"] = names.take(pa.array(players, mask=absent))
        columns[f"value_{rank}"] = _cells(explanation, players, absent)
        columns[f"contribution_{rank}"] = pa.array(values[rows, players], mask=absent)
        if explanation.method == "sampled":
            columns[f"standard_error_{rank}"] = pa.array(errors[rows, players], mask=absent)
    return pa.table(columns)


def _chosen_outputs(explanation: Explanation, predictions: Tensor, of: int | str | None) -> Tensor:
    if of is None:
        return predictions.argmax(axis=1) * explanation._is_classifier
    return np.full(len(predictions), output_number(explanation, of))


def output_number(explanation: Explanation, of: int | str) -> int:
    names = list(map(str, explanation.output_names))
    if str(of) not in names:
        binary = " A binary classifier is explained for its second class." if len(names) == 1 else ""
        hint = binary if explanation._is_classifier else ""
        raise OnnxLoomError(f"`of` is {quoted(of)}, and the classes or targets explained are {listed(names)}.{hint}")
    return names.index(str(of))


def _cells(explanation: Explanation, players: Tensor, absent: Tensor) -> pa.Array:
    """Each row's value in its own player's column, as text."""
    order = np.argsort(players, kind="stable")
    distinct, starts = np.unique(players[order], return_index=True)
    groups = zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)
    texts = [as_text(explanation._batch.cells(player).take(rows)).cast(pa.string()) for player, rows in groups]
    return pa.concat_arrays([pa.array([], pa.string()), *texts]).take(pa.array(np.argsort(order), mask=absent))
