"""`Explainer`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxloom.errors import FeedError, OnnxLoomError
from onnxloom.executable.session import thread_count
from onnxloom.explanation.coalitions import by_mixtures
from onnxloom.explanation.columns import Batch, Columns
from onnxloom.explanation.exact import Exact
from onnxloom.explanation.holding import Method, mixes_rows, row_by_row
from onnxloom.explanation.leaves import with_leaves_looked_up
from onnxloom.explanation.reading import sized_by_values, without_unread
from onnxloom.explanation.result import Explanation
from onnxloom.explanation.running import Feeds, Runner
from onnxloom.explanation.target import choose_output, find_target, with_link, with_plain_outputs
from onnxloom.explanation.terms import NotAdditiveError
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.opset.prepare import prepare_model
from onnxloom.passes.prune import prune
from onnxloom.runtime.planner import Operators
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.tables.columns.matching import ColumnNames
from onnxloom.tables.sessions import Scorable, parts_of
from onnxloom.tables.writing.labels import class_labels
from onnxloom.values import Tensor

_PICKLE_FORMAT = 2
_FEWEST_SAMPLES = 8
_TRIAL_ROWS = 32
# Up to so many rows, the NumPy engine is done before a model is compiled.
_FEW_ROWS = 512


class Explainer:
    """Gives interventional Shapley values: how far each column moves a prediction from the background's mean.

    `background` is an array, a dict of feeds or a table, and all its rows are used. `columns` names those of a table
    that the model takes, as in `score`. `output` names what to explain: by default the probabilities or scores.

    Forests and linear models are exact. Any other model is enumerated if it has few columns. Otherwise, or if
    `samples` is given, it is sampled: that many orders of the columns are drawn with `seed`. `method` says which, and
    `why_not_exact` says what ruled out the first. Values always add up to the model's own answer: where they
    would not, it is run on each mixture alone. One explainer serves several threads at once, and pickles.
    """

    def __init__(
        self,
        model: Scorable | Model,
        background: Any,
        *,
        output: str | None = None,
        samples: int | None = None,
        seed: int = 0,
        threads: int | None = None,
        columns: ColumnNames | None = None,
    ) -> None:
        if samples is not None and not (hasattr(samples, "__index__") and samples >= _FEWEST_SAMPLES):
            raise OnnxLoomError(f"samples must be None or an integer of at least {_FEWEST_SAMPLES}, not {samples!r}.")
        if not (hasattr(seed, "__index__") and seed >= 0):
            raise OnnxLoomError(f"seed must be an integer that is not negative, not {seed!r}.")
        thread_count(threads)
        operators: Operators = {}
        engine = "compiled"
        if isinstance(model, InferenceSession):
            operators, engine, threads = model._operators, model._engine, threads or model._requested_threads
        prepared = parts_of(model).model if isinstance(model, InferenceSession) else prepare_model(model)
        self._columns, labels = Columns(prepared), class_labels(prepared.graph)
        with about_the_background():
            batch = self._columns.batch(background, (), columns, ())
        plain = with_plain_outputs(self._columns.model)
        self.output = choose_output(plain.graph, labels, output)
        # An explainer is pickled and passed on, so it keeps no more of the table than the model reads.
        graph = prune(replace(plain.graph, outputs=(ValueInfo(self.output),)))
        self._feeds, self._given_names = without_unread(graph, batch.feeds), batch.names
        self._samples, self._seed = samples, seed
        interpreted, sample = Runner(plain, operators, threads, "numpy"), take_rows(self._feeds, slice(_TRIAL_ROWS))
        if (looked_up := with_leaves_looked_up(interpreted, self.output, sample)) is not plain:
            interpreted = Runner(looked_up, operators, threads, "numpy")
        self._target = find_target(interpreted, self.output, labels.get(self.output, ()), sample)
        self._model = interpreted.on(engine)
        if not sized_by_values(graph):
            interpreted = interpreted.for_any_batch([self._target.name], sample)
        self.why_not_exact: str | None = None
        self._method = self._chosen_method(interpreted)
        self.method, self.scale = self._method.values.method, self._target.scale
        self.feature_names = self._names(batch)

    def _chosen_method(self, interpreted: Runner) -> Method:
        target, players, feeds = self._target, self._columns.players, self._feeds
        runner = self._model if interpreted.model is self._model.model else interpreted.on(self._model.engine)
        first = interpreted if count_rows(feeds) <= _FEW_ROWS else runner
        outputs = target.of(first, feeds)
        if (undefined := np.flatnonzero(~np.isfinite(outputs).all(axis=1))).size:
            raise FeedError(
                f"The model gives NaN or infinity for {undefined.size:,} of the background's rows, the first being row "
                f"{undefined[0]} (counting from 0). Leave them out, or fill their missing values."
            )
        if mixes_rows(first, target, feeds, outputs):
            self.why_not_exact = "a row's answer depends on the other rows of its batch"
            return self._row_by_row
        try:
            return Method.of(Exact(runner, target, players, feeds), outputs)
        except NotAdditiveError as error:
            self.why_not_exact = str(error)
        outputs = target.of(runner, feeds)
        return Method.of(by_mixtures(runner, target, players, feeds, outputs, self._samples, self._seed), outputs)

    @cached_property
    def _row_by_row(self) -> Method:
        return row_by_row(self._model, self._target, self._columns.players, self._feeds, self._samples, self._seed)

    def __call__(self, rows: Any, keep: ColumnNames | None = (), *, columns: ColumnNames | None = None) -> Explanation:
        """Of a table, the `keep` columns are set aside from a matrix input, and are copied to the reasons."""
        return self._explain(self._columns.batch(rows, keep, columns, list(self._given_names.values())))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"format": _PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("format", 1)) > _PICKLE_FORMAT:
            raise OnnxLoomError("This explainer was pickled by a newer onnxloom. Upgrade onnxloom to open it.")
        vars(self).update(_from_format_1(state) if version == 1 else state)

    def __repr__(self) -> str:
        sizes = f"{len(self.feature_names)} features, {count_rows(self._feeds)} background rows"
        return f"Explainer({self.output!r}, {sizes}, method={self.method!r}, scale={self.scale!r})"

    def _names(self, batch: Batch) -> list[str]:
        given = {**self._given_names, **batch.names}
        return [given.get(player, name) for player, name in enumerate(self._columns.names)]

    def _explain(self, batch: Batch) -> Explanation:
        count, target, method = count_rows(batch.feeds), self._target, self._method
        values = errors = np.zeros((0, len(self.feature_names), len(target.outputs)))
        if count:
            with np.errstate(invalid="ignore"):
                method, values, errors = self._held(batch.feeds)
        shown = (..., 0) if len(target.outputs) == 1 else ...
        return Explanation(
            values=values[shown],
            base_values=method.base[None].repeat(count, axis=0)[shown],
            feature_names=self._names(batch),
            scale=self.scale,
            method=method.values.method,
            standard_errors=errors[shown],
            output=self.output,
            output_names=list(target.outputs),
            _is_classifier=target.is_classifier,
            _link=target.link,
            _batch=batch,
        )

    def _held(self, feeds: Feeds) -> tuple[Method, Tensor, Tensor]:
        """Values that add up to the model's answers, their standard errors, and the least exact method among them."""
        method, values, errors = self._method, *self._method(feeds)
        if method.is_row_by_row:
            method.insist(values, self._model, self._target, feeds)
        elif (missed := method.misses(values, self._model, self._target, feeds)).size:
            # Mixtures miss because they share a batch, which spoils those of every row.
            rows = missed if isinstance(method.values, Exact) else np.arange(len(values))
            method, again = self._row_by_row, take_rows(feeds, rows)
            values[rows], errors[rows] = method(again)
            method.insist(values[rows], self._model, self._target, again)
            warnings.warn(
                f"Some rows' {self.method} values did not add up to the model's answer. "
                f"They were {method.values.method} instead, with each mixture in a run of its own.",
                stacklevel=1,
            )
        return method, values, errors


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """It held the background's whole table, and neither a model to hold the values to nor the target's link."""
    batch, values, base = state.pop("_background"), state["_method"], state.pop("_base")
    runner = values._runner
    model = Runner(with_plain_outputs(state["_columns"].model), runner.operators, runner.threads, runner.engine)
    method = Method(values, base, np.ptp(state["_target"].of(model, batch.feeds), axis=0))
    added = {"_feeds": batch.feeds, "_given_names": batch.names, "_samples": None, "_seed": 0, "_model": model}
    return (
        state | added | {"_method": method, "_target": with_link(state["_target"], model.model.graph, state["output"])}
    )


@contextmanager
def about_the_background() -> Iterator[None]:
    try:
        yield
    except FeedError as error:
        raise FeedError(f"The background cannot be used. {error}") from None
