"""Looks beyond the rows given: one cell of a row that agrees is changed to what a later table may hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxloom.converting.column_kinds import known_gaps
from onnxloom.converting.estimator import as_matrix, parts_within
from onnxloom.converting.features import gap_in, holds_text
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.trees.libraries import categorical_columns, is_a, read_forest
from onnxloom.errors import OnnxLoomError, quoted
from onnxloom.values import MapType, Tensor
from onnxloom.verification.trial import Trial, spread

_ROWS_PER_COLUMN = 24
_MOST_COLUMNS = 128
# Each row is stored whole, however few of its cells are changed.
_MOST_CELLS = 1 << 23
_MIXED_ROWS = 2000
_NEW_CATEGORY = "never seen before"


@dataclass(frozen=True)
class Finding:
    """Of `tried` rows with a cell of this `kind` in `column`, the file differs on `rows`. `value` is one such cell."""

    kind: str
    column: str
    value: str
    rows: int
    tried: int


class Probe(NamedTuple):
    """Made-up rows. `differing` is all of them where the file `fails`, and the estimator does not."""

    kind: str
    trial: Trial
    columns: Tensor
    values: Sequence[Any]
    differing: Tensor
    fails: bool = False


def findings(trial: Trial) -> list[Finding]:
    return [found for probe in probes(trial) for found in findings_of(probe)]


def findings_of(probe: Probe) -> Iterator[Finding]:
    names = probe.trial.data.columns
    for column in np.unique(probe.columns[probe.differing]).tolist():
        rows = probe.differing[probe.columns[probe.differing] == column]
        value = probe.values[rows[0]]
        name, shown = names[column].name if names else str(column), quoted(value) if isinstance(value, str) else value
        yield Finding(probe.kind, name, str(shown), len(rows), int((probe.columns == column).sum()))


def probes(trial: Trial, thresholds: bool = True) -> Iterator[Probe]:
    agreeing = np.setdiff1d(np.arange(len(trial.data)), trial.differing)
    if not len(agreeing) or isinstance(trial.export.inputs[0].type, MapType):
        return
    base = replace(trial, data=trial.data.take(agreeing[spread(len(agreeing))]))
    # Of a sparse array only the rows that are changed are made dense.
    vectors = (base if hasattr(trial.data.native, "tocsr") else trial).data.vectors()
    most = max(1, min(_MOST_COLUMNS, _MOST_CELLS // (_ROWS_PER_COLUMN * len(vectors))))
    chosen = {n: vectors[n] for n in np.unique(np.linspace(0, len(vectors) - 1, most).astype(int)).tolist()}
    is_coded = {n for n, column in enumerate(trial.data.columns) if column.categories is not None}
    texts = {n: cells for n, cells in chosen.items() if holds_text(cells)}
    numbers = {n: cells for n, cells in chosen.items() if cells.dtype.kind in "fiu" and n not in is_coded}
    gaps = {n: [np.nan] for n, cells in chosen.items() if cells.dtype.kind in "fO"}
    gaps |= {n: [np.datetime64("NaT")] for n, cells in chosen.items() if cells.dtype.kind == "M"}
    known = known_gaps(*(step.estimator for step in trial.steps))
    usual = {n: known[column.name] for n, column in enumerate(trial.data.columns) if column.name in known}
    gaps |= {n: [gap_in(cells, usual.get(n, np.nan))] for n, cells in texts.items() if cells.dtype.kind == "O"}
    yield from _tried("gap", base, gaps)
    # XGBoost refuses a new category, or now and then takes it for the next one in the alphabet.
    parts = (part for step in trial.steps for part in parts_within(step.estimator))
    if not any(is_a(part, "xgboost", "XGBModel", "Booster") and categorical_columns(part) for part in parts):
        yield from _tried("unseen category", base, {n: [_NEW_CATEGORY] for n in texts})
    yield from _tried("zero", base, {n: [0] for n in numbers})
    yield from _tried("unseen number", base, {n: _beyond(cells) for n, cells in numbers.items()})
    if thresholds:
        yield from _tried("threshold", base, _on_thresholds(base, [n for n in numbers if numbers[n].dtype.kind == "f"]))


def mixed(trial: Trial) -> Trial | None:
    """New rows, with each cell from another row of the table. None if the estimator refuses them.

    The rows of the fit can hide a fault: each is its own nearest neighbour, for one.
    """
    rng, width = np.random.default_rng(0), int(np.prod(trial.data.native.shape[1:]))
    rows = rng.integers(len(trial.data), size=max(1, min(_MIXED_ROWS, _MOST_CELLS // width)))
    result = replace(trial, data=trial.data.take(rows).changed(lambda _, cells: rng.permutation(cells)))
    try:
        with np.errstate(all="ignore"):
            return result if len(result.want.scores) else None
    except Exception:
        return None


def _tried(kind: str, base: Trial, values: Mapping[int, Sequence[Any]]) -> Iterator[Probe]:
    """If either side refuses the rows, each half of the columns is tried alone."""
    if not (numbers := [number for number in values if len(values[number])]):
        return
    columns = np.repeat(numbers, _ROWS_PER_COLUMN)
    cells = [values[number][row % len(values[number])] for number in numbers for row in range(_ROWS_PER_COLUMN)]

    def change(number: int, vector: Tensor) -> Tensor | None:
        rows = np.flatnonzero(columns == number)
        vector = vector.copy()
        vector[rows] = [cells[row] for row in rows]
        return vector if len(rows) else None

    rows = np.random.default_rng(0).integers(len(base.data), size=len(columns))
    is_taken = False
    try:
        with np.errstate(all="ignore"):
            trial = replace(base, data=base.data.take(rows).changed(change))
            is_taken = len(trial.want.scores) > 0
            probe = Probe(kind, trial, columns, cells, trial.differing)
    except Exception as error:
        if len(numbers) > 1:
            for half in (numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]):
                yield from _tried(kind, base, {number: values[number] for number in half})
        elif is_taken and isinstance(error, OnnxLoomError):
            yield Probe(kind, trial, columns, cells, np.arange(len(columns)), fails=True)
        elif is_taken:
            raise
    else:
        yield probe


def _beyond(cells: Tensor) -> list[Any]:
    """Somewhat outside the column's range, and of its sign. For a column of codes these are unseen categories."""
    if not len(finite := cells[np.isfinite(cells)]):
        return []
    low, high = finite.min().item(), finite.max().item()
    if cells.dtype.kind != "f":
        limits = np.iinfo(cells.dtype)
        return [value for value in (high + 1, low - 1) if limits.min <= value <= limits.max and (value > 0 or low < 0)]
    step = (high - low) / 4 or 1
    return [high + step, low - step if low < 0 else low / 2]


def _on_thresholds(base: Trial, numbers: Sequence[int]) -> dict[int, list[Any]]:
    """For each column that the last step's trees see unchanged or scaled: values on thresholds, and beside them."""
    try:
        forest = read_forest(base.steps[-1].estimator)
    except UnreadableError:
        return {}
    if forest is None:
        return {}
    features = np.concatenate([np.where(tree.left >= 0, tree.feature, -1) for tree in forest.trees])
    thresholds = np.concatenate([tree.threshold for tree in forest.trees])
    vectors, found = base.data.vectors(), {}
    seen = as_matrix(base.stages[-1]) if len(base.steps) > 1 else None
    for number in numbers:
        cells = vectors[number]
        for feature, slope, offset in [(number, 1.0, 0.0)] if seen is None else _lines(cells, seen):
            # The nodes nearest to the roots come first, and most rows reach them.
            own = thresholds[(features == feature) & (np.abs(thresholds) < np.finfo(np.float32).max)]
            distinct, counts = np.unique(own, return_counts=True)
            on = ((distinct[np.argsort(-counts)[: _ROWS_PER_COLUMN // 3]] - offset) / slope).astype(cells.dtype)
            found[number] = np.r_[on, np.nextafter(on, np.inf), np.nextafter(on, -np.inf)].tolist()
    return found


def _lines(cells: Tensor, seen: Tensor) -> Iterator[tuple[int, float, float]]:
    """The first column of `seen` that is a line in `cells`, with its slope and offset."""
    known = np.isfinite(cells)
    if seen.dtype.kind != "f" or len(np.unique(cells[known])) < 3:
        return
    x, ys = cells[known].astype(np.float64), seen[known].astype(np.float64)
    low, high = x.argmin(), x.argmax()
    with np.errstate(invalid="ignore"):
        slopes = (ys[high] - ys[low]) / (x[high] - x[low])
        offsets = ys[low] - slopes * x[low]
        fits = (slopes != 0) & np.isclose(x[:, None] * slopes + offsets, ys, 1e-5, 1e-6).all(0)
    for feature in np.flatnonzero(fits)[:1].tolist():
        yield feature, slopes[feature], offsets[feature]
