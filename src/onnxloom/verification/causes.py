"""Finds the step at which each row goes wrong, and tries out explanations until one holds.

The estimator is resumed from each of the file's own values in turn. A step is at fault for the rows whose answer
moves when the file takes that step over.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from onnxloom.converting.estimator import Step, as_matrix, like
from onnxloom.converting.trees.forest import Forest
from onnxloom.passes.editing import widened
from onnxloom.tables.columns.stored import StoredColumn
from onnxloom.values import Tensor
from onnxloom.verification import changes, imitations
from onnxloom.verification.answers import Answers, gaps
from onnxloom.verification.blamed_nodes import StepSpan
from onnxloom.verification.data import Change, Data, with_columns
from onnxloom.verification.explanations import TEXTS
from onnxloom.verification.export import Export
from onnxloom.verification.mending.forests import ForestMender, equality_count
from onnxloom.verification.seams import find_seams, unlike
from onnxloom.verification.trial import Trial

# What float32 loses in a sum of some hundreds of terms, as a share of its largest results.
_SUM_ROUNDING = 2e-6
# The features of a sparse step are compared as dense ones, so many rows go in parts.
_MOST_CELLS = 1 << 24


@dataclass(frozen=True)
class Cause:
    """`step` is the first that differs, and `rows` are positions in the table. A row may have several causes."""

    kind: str
    step: str
    rows: Tensor
    text: str
    _span: StepSpan | None = field(default=None, repr=False)


class _Guess(NamedTuple):
    """`holds` tells for each row of a trial whether the explanation is confirmed."""

    kind: str
    text: str
    holds: Callable[[Trial], Tensor]


def find_causes(trial: Trial) -> list[Cause]:
    if not len(trial.differing):
        return []
    if trial.breakage:
        return [Cause("missing_values", trial.breakage.step, trial.differing, trial.breakage.text)]
    merged: dict[tuple[str, str], Cause] = {}
    for cause in _Search(trial, trial.differing).causes():
        # Those at one step that are of one kind become one cause.
        earlier = merged.setdefault((cause.kind, cause.step), cause)
        text = earlier.text if cause.text in earlier.text else f"{earlier.text} {cause.text}"
        merged[cause.kind, cause.step] = replace(cause, rows=np.union1d(earlier.rows, cause.rows), text=text)
    return sorted(merged.values(), key=lambda cause: -len(cause.rows))


class _Search:
    def __init__(self, whole: Trial, rows: Tensor) -> None:
        self._whole, self._rows, self._pairing = whole, rows, whole.pairing

    def causes(self) -> Iterator[Cause]:
        rows = self._rows
        for kind, text, inputs in self._other_feeds():
            before = self._on(rows)
            # From here on the file is fed as it should be, so that other causes show.
            self._whole = replace(self._whole, export=self._whole.export.fed_as(inputs))
            after = self._on(rows)
            if (moved := self._pairing.differ(before.got, after.got)).any():
                yield Cause(kind, f"the input of {self._whole.steps[0]}", rows[moved], TEXTS[text])
            rows = rows[after.differing]
            if not len(rows):
                return
        widest = max(np.prod(np.shape(stage)[1:], dtype=int) for stage in self._on(rows[:1]).stages)
        for part in np.array_split(rows, min(len(rows), 1 + len(rows) * widest // _MOST_CELLS)):
            yield from self._step_by_step(part)

    def _other_feeds(self) -> Iterator[tuple[str, str, Any]]:
        data, inputs = self._whole.data, self._whole.export.inputs
        if self._whole.lacks_columns:
            names = [column if column.is_text else StoredColumn(column.name) for column in data.columns]
            yield "column_order", "order", with_columns(inputs, names)
            if names != list(data.columns):
                yield "categories", "codes", with_columns(inputs, data.columns)

    def _on(self, rows: Tensor) -> Trial:
        return replace(self._whole, data=self._whole.data.take(rows))

    @cached_property
    def _seams(self) -> dict[int, str]:
        return find_seams(self._whole)

    def _step_by_step(self, rows: Tensor) -> Iterator[Cause]:
        trial, steps = self._on(rows), self._whole.steps
        answers, start, blamed = trial.want, 0, np.zeros(len(rows), bool)
        if not trial.data.is_float32() and all(info.type.dtype != np.float64 for info in _tensors(trial.export)):
            answers = _attempt(lambda: replace(trial, data=trial.data.changed(changes.as_float32)).want) or answers
            # A row that the rounding moves, but not to where the file has it, is left to the steps.
            blamed = self._pairing.differ(answers, trial.want) & ~self._pairing.differ(trial.got, answers)
            if blamed.any():
                yield Cause("rounding", f"the input, ahead of {steps[-1]}", rows[blamed], TEXTS["input"])
        for stop, name in self._seams.items():
            value = trial.export.run([name], trial.data)[name]
            cells = unlike(value, as_matrix(trial.stages[stop]))
            later = _attempt(partial(_resumed, trial, stop, value))
            moved = cells.any(1) if later is None else self._pairing.differ(later, answers)
            moved &= ~blamed | cells.any(1)
            span = StepSpan(self._seams.get(start), (name,))
            if (rounded := moved & ~cells.any(1)).any():
                where = f"{_named(steps[start:stop])}, ahead of {steps[-1]}"
                yield Cause("rounding", where, rows[rounded], TEXTS["carried"], span)
            for where, faulty, columns in _by_branch(steps[start:stop], cells & moved[:, None]):
                guesses = self._transformer_guesses(start, stop)
                yield from self._explained(where, span._replace(columns=columns), rows[faulty], guesses)
            answers, start, blamed = later or answers, stop, blamed | moved
        left = ~blamed if start and later is None else ~blamed | self._pairing.differ(trial.got, answers)
        span = StepSpan(self._seams.get(start), tuple(self._pairing.outputs[:1]))
        yield from self._explained(_named(steps[start:]), span, rows[left], self._last_guesses(start))

    def _explained(self, step: str, span: StepSpan, rows: Tensor, guesses: Iterator[_Guess]) -> Iterator[Cause]:
        while len(rows) and (guess := next(guesses, None)):
            holds = _attempt(partial(guess.holds, self._on(rows)))
            if holds is not None and holds.any():
                yield Cause(guess.kind, step, rows[holds], guess.text, span)
                rows = rows[~holds]
        if len(rows):
            yield Cause("unknown", step, rows, TEXTS["unknown"], span)

    def _transformer_guesses(self, start: int, stop: int) -> Iterator[_Guess]:
        data, name = self._whole.data, self._seams[stop]

        def agree(trial: Trial) -> Tensor:
            return ~unlike(trial.export.run([name], trial.data)[name], as_matrix(trial.stages[stop])).any(1)

        yield _Guess("missing_values", TEXTS["gaps"], _after(changes.fills(data, None), agree))
        yield _Guess("rounding", TEXTS["threshold"], _after(changes.nudges(data), agree))
        for step in self._whole.steps[start:stop]:
            yield _Guess("categories", TEXTS["rare"], _after(changes.usual_categories(data, step.estimator), agree))
            yield _Guess("tokens", TEXTS["tokens"], _after(changes.plain_words(step.estimator), agree))
        yield from _text_guesses()

    def _last_guesses(self, start: int) -> Iterator[_Guess]:
        whole, pairing = self._whole, self._pairing

        def wanted(trial: Trial) -> Answers:
            """What the last steps of the estimator make of the file's features."""
            name = self._seams.get(start)
            return trial.want if name is None else _resumed(trial, start, trial.export.run([name], trial.data)[name])

        def agree(trial: Trial) -> Tensor:
            return ~pairing.differ(trial.got, wanted(trial))

        def clearly_agree(trial: Trial) -> Tensor:
            """A row just past the tolerance must not count for slipping just within it."""
            return agree(trial) & ~pairing.apart(trial.got, wanted(trial), 1 / 4, rounding)

        def is_negated(trial: Trial) -> Tensor:
            want = wanted(trial)
            return pairing.apart(trial.got, want) & ~pairing.apart(trial.got.negated(), want)

        def matches(export: Callable[[], Export], other: Callable[[Trial], Answers]) -> Callable[[Trial], Tensor]:
            return lambda trial: ~pairing.differ(replace(trial, export=export()).got, other(trial))

        def rewritten(forest: Forest) -> Callable[[], Export]:
            return cache(
                lambda: whole.export.altered(mender.rewritten(forest, False), True).fed_as(whole.export.inputs)
            )

        scores = self._on(self._rows).want.scores
        rounding = _SUM_ROUNDING * np.abs(scores[np.isfinite(scores)]).max(initial=0)
        mender = ForestMender(whole)
        forest = _attempt(lambda: mender.forest)
        yield _Guess("labels", TEXTS["labels"], lambda trial: ~pairing.apart(trial.got, wanted(trial)) & ~agree(trial))
        yield _Guess("rounding", TEXTS["size"], lambda t: gaps(t.got.scores, wanted(t).scores) <= rounding)
        # It must hold for most rows, since a few may be negated by chance, as by a tree whose leaves are -1 and 1.
        if pairing.apart(whole.got.negated(), whole.want).mean() < 1 / 2:
            yield _Guess("sign", TEXTS["sign"], is_negated)
        yield _Guess("rounding", TEXTS["threshold"], _after(changes.nudges(whole.data), clearly_agree))
        fills = changes.fills(whole.data, forest.blank if forest and len(whole.steps) == 1 else None)
        yield _Guess("missing_values", TEXTS["gaps"], _after(fills, clearly_agree))
        if forest is not None:
            mends = matches(rewritten(forest), wanted)
            for careless in imitations.careless_forests(forest):
                repeats = matches(rewritten(careless), lambda trial: trial.got)
                yield _Guess("missing_values", TEXTS["directions"], partial(_both, repeats, mends))
            lacks_sets = forest.category_count > equality_count(whole.export.graph)
            yield _Guess("categories", TEXTS["sets"], mends) if lacks_sets else _Guess("trees", TEXTS["trees"], mends)
        yield from _text_guesses()
        yield _Guess("interpolation", TEXTS["steps"], imitations.without_interpolation)
        yield _Guess("calibration", TEXTS["response"], imitations.with_probabilities_calibrated)
        for power, name in ((0, "uniform"), (2, "squared")):
            yield _Guess("weights", TEXTS[name], partial(imitations.with_other_weights, power))
        yield _Guess("rounding", TEXTS["float64"], partial(_in_float64, clearly_agree))


def _text_guesses() -> Iterator[_Guess]:
    damped, unbroken = imitations.with_other_logarithm, imitations.with_stop_words_kept
    yield _Guess("term_frequency", TEXTS["sublinear"], partial(imitations.with_faults, [damped]))
    yield _Guess("tokens", TEXTS["stop words"], partial(imitations.with_faults, [unbroken]))
    both = f"{TEXTS['sublinear']} {TEXTS['stop words']}"
    yield _Guess("tokens", both, partial(imitations.with_faults, [damped, unbroken]))


def _tensors(export: Export) -> list[Any]:
    return [info for info in export.inputs if hasattr(info.type, "dtype")]


def _attempt(experiment: Callable[[], Any]) -> Any:
    """None if either side refuses the altered data, as any library may. The guess then stays unconfirmed."""
    try:
        with np.errstate(all="ignore"):
            return experiment()
    except Exception:
        return None


def _resumed(trial: Trial, step: int, value: Tensor) -> Answers:
    return trial.resumed(step, like(trial.stages[step], value))


def _after(alternatives: Sequence[Change], agree: Callable[[Trial], Tensor]) -> Callable[[Trial], Tensor]:
    def holds(trial: Trial) -> Tensor:
        altered: list[Data] = [trial.data.changed(change) for change in alternatives]
        return np.all([agree(replace(trial, data=data)) for data in altered], axis=0) & ~agree(trial)

    return holds


def _both(first: Callable[[Trial], Tensor], second: Callable[[Trial], Tensor], trial: Trial) -> Tensor:
    holds = first(trial)
    return holds & second(trial) if holds.any() else holds


def _in_float64(agree: Callable[[Trial], Tensor], trial: Trial) -> Tensor:
    export = trial.export.altered(widened(trial.export.model))
    return agree(replace(trial, export=export)) & ~agree(trial)


def _named(steps: Sequence[Step]) -> str:
    """Several, where the file has no value between them."""
    return " or ".join(map(str, steps))


def _by_branch(steps: Sequence[Step], cells: Tensor) -> Iterator[tuple[str, Any, slice | None]]:
    """The rows with differing `cells`, for each branch of a ColumnTransformer that writes some."""
    last = steps[-1]
    if len(steps) > 1 or not hasattr(last.estimator, "output_indices_"):
        yield _named(steps), cells.any(1), None
        return
    for name, branch, _ in last.estimator.transformers_:
        columns = last.estimator.output_indices_[name]
        yield f"{Step(name, branch)} in {last}", cells[:, columns].any(1), columns
