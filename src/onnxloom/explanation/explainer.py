"""`Explainer`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnxloom.errors import FeedError, OnnxLoomError
from onnxloom.executable.session import thread_count
from onnxloom.explanation.coalitions import DEFAULT_SAMPLES, Enumerated, Sampled, can_enumerate
from onnxloom.explanation.columns import Batch, Columns
from onnxloom.explanation.exact import Exact
from onnxloom.explanation.result import Explanation
from onnxloom.explanation.running import Runner, count_rows, picked
from onnxloom.explanation.target import choose_output, find_target, with_plain_outputs
from onnxloom.explanation.terms import NotAdditiveError
from onnxloom.graph.model import Model
from onnxloom.opset.prepare import prepare_model
from onnxloom.runtime.planner import Operators
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.columns.matching import ColumnNames
from onnxloom.tables.sessions import Scorable, parts_of
from onnxloom.tables.writing.labels import class_labels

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
    `why_not_exact` says what ruled out the first. One explainer serves several threads at once, and pickles.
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
            self._background = self._columns.batch(background, (), columns, None)
        feeds, players = self._background.feeds, self._columns.players
        plain, sample = with_plain_outputs(self._columns.model), picked(feeds, slice(_TRIAL_ROWS))
        self.output = choose_output(plain.graph, labels, output)
        interpreted = Runner(plain, operators, threads, "numpy")
        self._target = target = find_target(interpreted, self.output, labels.get(self.output, ()), sample)
        interpreted = interpreted.for_any_batch([target.name], sample)
        runner = interpreted.on(engine)
        outputs = target.of(interpreted if count_rows(feeds) <= _FEW_ROWS else runner, feeds)
        if (undefined := np.flatnonzero(~np.isfinite(outputs).all(axis=1))).size:
            raise FeedError(
                f"The model gives NaN or infinity for {undefined.size:,} of the background's rows, the first being row "
                f"{undefined[0]} (counting from 0). Leave them out, or fill their missing values."
            )
        self._base, self.why_not_exact = outputs.mean(axis=0), None
        self._method: Exact | Enumerated | Sampled
        try:
            self._method = Exact(runner, target, players, feeds)
        except NotAdditiveError as error:
            self.why_not_exact = str(error)
            if samples is None and can_enumerate(len(self._columns.names), len(outputs)):
                self._method = Enumerated(runner, target, players, feeds)
            else:
                self._method = Sampled(runner, target, players, feeds, outputs, samples or DEFAULT_SAMPLES, seed)
        self.method, self.scale = self._method.method, target.scale
        self.feature_names = self._names(self._background)

    def __call__(self, rows: Any, keep: ColumnNames | None = (), *, columns: ColumnNames | None = None) -> Explanation:
        """Of a table, the `keep` columns are set aside from a matrix input, and are copied to the reasons."""
        return self._explain(self._columns.batch(rows, keep, columns, self._background))

    def __repr__(self) -> str:
        sizes = f"{len(self.feature_names)} features, {count_rows(self._background.feeds)} background rows"
        return f"Explainer({self.output!r}, {sizes}, method={self.method!r}, scale={self.scale!r})"

    def _names(self, batch: Batch) -> list[str]:
        given = {**self._background.names, **batch.names}
        return [given.get(player, name) for player, name in enumerate(self._columns.names)]

    def _explain(self, batch: Batch) -> Explanation:
        count, target = count_rows(batch.feeds), self._target
        if count:
            with np.errstate(invalid="ignore"):
                values, errors = self._method(batch.feeds)
        else:
            values = np.zeros((0, len(self.feature_names), len(target.outputs)))
            errors = values if self.method == "sampled" else None
        shown = (..., 0) if len(target.outputs) == 1 else ...
        return Explanation(
            values=values[shown],
            base_values=np.tile(self._base, (count, 1))[shown],
            feature_names=self._names(batch),
            scale=self.scale,
            method=self.method,
            standard_errors=(np.zeros(values.shape) if errors is None else errors)[shown],
            output=self.output,
            output_names=list(target.outputs),
            _is_classifier=target.is_classifier,
            _batch=batch,
        )


@contextmanager
def about_the_background() -> Iterator[None]:
    try:
        yield
    except FeedError as error:
        raise FeedError(f"The background cannot be used. {error}") from None
