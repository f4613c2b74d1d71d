"""One `onnxloom explain`: from data files to a table of reasons and a page, in flat memory."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from onnxloom.errors import FeedError, RunError
from onnxloom.explanation.columns import Columns, is_nameless
from onnxloom.explanation.explainer import Explainer, about_the_background
from onnxloom.explanation.page import Page
from onnxloom.explanation.reasons import reasons_table
from onnxloom.explanation.result import Explanation
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.batches import count_rows
from onnxloom.tables.columns.matching import Request
from onnxloom.tables.columns.notices import Notices
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.read import array_path, read_feeds
from onnxloom.tables.reading.csv_layout import CsvOptions
from onnxloom.tables.reading.sources import open_tables, table_paths
from onnxloom.tables.scorer import Scorer
from onnxloom.tables.sessions import parts_of
from onnxloom.tables.stream import Progress, score_files
from onnxloom.tables.writing.results import check_distinct
from onnxloom.tables.writing.sinks import Destination, open_sink
from onnxloom.values import Value

# Rows at a time for each thread: few enough for the bar to move, and for their values to stay small.
_BATCH_ROWS = {"tree": 1024, "linear": 4096, "enumerated": 2, "sampled": 2}
_MOST_BATCH_VALUES = 1 << 21
_READ_ROWS = 1 << 14


@dataclass(frozen=True)
class ExplanationJob:
    """`session` returns no dict per row. Of a longer background, `background_rows` are drawn with `seed`."""

    session: InferenceSession
    data: Sequence[str]
    background: str
    options: CsvOptions
    destination: Destination
    page: Page | None
    keep: Sequence[str] | None
    columns: Sequence[str] | None
    background_rows: int
    output: str | None
    samples: int | None
    seed: int
    top: int
    direction: str
    of: str | None

    def paths(self) -> list[Path]:
        """Every file that is read."""
        arrays = {data: array_path(data) for data in (tuple(self.data), (self.background,))}
        return [path for data, found in arrays.items() for path in ([found] if found else table_paths(data))]

    def run(self, progress: Progress) -> Explainer:
        request = Scorer(self.session, keep=self.keep, columns=self.columns).request
        paths = [] if array_path(self.data) else table_paths(self.data)
        names = None
        if paths and Columns(parts_of(self.session).model).takes_by_position:
            binding = next(open_tables(paths, request, self.options)).binding
            names = tuple(binding.names[position] for position in binding.fed)
        with about_the_background():
            background = self._drawn(self._background_runs(request, names))
        explainer = Explainer(self.session, background, output=self.output, samples=self.samples, seed=self.seed)
        values = len(explainer.feature_names) * len(explainer._target.outputs)
        wanted = _BATCH_ROWS[explainer.method] * parts_of(self.session).threads
        size = max(min(wanted, _MOST_BATCH_VALUES // values), 1)
        if paths:
            score_files(_Reasons(self, explainer, paths, size), paths, self.options, self.destination, progress)
        else:
            self._run_arrays(explainer, request, size, progress)
        return explainer

    def _run_arrays(self, explainer: Explainer, request: Request, size: int, progress: Progress) -> None:
        feeds = read_feeds(request.inputs, self.data, keep=self.keep, columns=self.columns)
        count = count_rows(feeds)
        with open_sink(self.destination) as sink:
            for start in range(0, count or 1, size):
                explanation = _like_the_first(
                    explainer({name: value[start : start + size] for name, value in feeds.items()}), explainer
                )
                reasons = reasons_table(explanation, self.top, self.direction, self.of)
                sink.write(sink.encode(reasons))
                if self.page:
                    self.page.add(explanation, {}, 0, np.arange(len(explanation)) + start)
                progress(done := start + len(explanation), done / (count or 1))

    def _background_runs(self, request: Request, names: tuple[str, ...] | None) -> Iterator[dict[str, Value]]:
        """A matrix takes the columns that it takes from the rows, `names`, so the file may hold others too."""
        if array_path(self.background):
            yield read_feeds(request.inputs, self.background)
            return
        paths, chosen = table_paths(self.background), replace(request, keep=())
        if names is not None:
            chosen = request if is_nameless(names) else replace(chosen, columns=names)
            try:
                next(open_tables(paths, chosen, self.options))
            except FeedError as error:
                # With no header on one side, order is all there is to go by.
                chosen = replace(request, keep=(), columns=None)
                try:
                    found = next(open_tables(paths, chosen, self.options)).binding.names
                except FeedError:
                    found = None
                if found is None or not (is_nameless(found) or is_nameless(names)):
                    raise FeedError(str(error).replace("`columns` names", "the model takes from the rows")) from None
        for file in open_tables(paths, chosen, self.options):
            yield from (rows.feeds() for rows in file.batches(_READ_ROWS))

    def _drawn(self, runs: Iterator[dict[str, Value]]) -> dict[str, Value]:
        """Each row draws a number, and those with the lowest stay, in their order."""
        random, draws, total, drawn = np.random.default_rng(self.seed), np.zeros(0), 0, dict[str, Value]()
        for run in runs:
            if not (count := count_rows(run)) and drawn:
                continue
            draws, total = np.append(draws, random.random(count)), total + count
            kept = np.sort(np.argsort(draws)[: self.background_rows])
            for name, value in run.items():
                earlier = drawn[name] if total > count else value[:0]
                if np.shape(earlier)[1:] != np.shape(value)[1:]:
                    raise FeedError("Its rows are not all of one length.")
                drawn[name] = np.concatenate([earlier, value])[kept]
            draws = draws[kept]
        if total > self.background_rows:
            message = f"The background is {self.background_rows:,} rows, drawn at random from {total:,}."
            warnings.warn(f"{message} --background-rows sets that number.", stacklevel=1)
        return drawn


def _like_the_first(explanation: Explanation, explainer: Explainer) -> Explanation:
    """A file has one set of columns, also if some rows needed another method. A warning has then named it."""
    return replace(explanation, method=explainer.method)


class _Reasons(Scorer):
    """Gives reasons in place of scores, so that files are read, bound, rejected and written as `run` does it."""

    def __init__(self, job: ExplanationJob, explainer: Explainer, paths: Sequence[Path], batch_rows: int) -> None:
        super().__init__(job.session, keep=job.keep, columns=job.columns, batch_rows=batch_rows)
        self._job, self._explainer = job, explainer
        self._files = {str(path): number for number, path in enumerate(paths)}

    def score_rows(self, rows: Rows, notices: Notices) -> pa.Table:
        job, explainer = self._job, self._explainer
        try:
            explanation = _like_the_first(explainer._explain(explainer._columns.from_rows(rows, notices)), explainer)
        except RunError:
            # This names the row, if the model itself refuses one.
            super().score_rows(rows, Notices())
            raise
        reasons = reasons_table(explanation, job.top, job.direction, job.of)
        names, kept = ([own[p] for p in rows.binding.kept] for own in (rows.binding.names, rows.columns))
        check_distinct(names, reasons.column_names)
        if job.page:
            numbers = rows.first + (np.arange(len(rows)) if rows.numbers is None else rows.numbers)
            file_name = rows.file if len(self._files) > 1 else ""
            job.page.add(
                explanation, dict(zip(names, kept, strict=True)), self._files.get(rows.file, 0), numbers, file_name
            )
        return pa.table([*kept, *reasons.columns], [*names, *reasons.column_names])
