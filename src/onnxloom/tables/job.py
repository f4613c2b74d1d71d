"""One `onnxloom run`: from data files to a result."""

import shutil
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from onnxloom.errors import FeedError, OnnxLoomError, quoted
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.columns.categories import known_categories
from onnxloom.tables.columns.notices import Notices
from onnxloom.tables.feeds import required_inputs
from onnxloom.tables.read import array_path, read_feeds
from onnxloom.tables.reading.arrays import ARRAY_SUFFIXES
from onnxloom.tables.reading.csv_layout import CsvOptions
from onnxloom.tables.reading.sources import table_paths
from onnxloom.tables.scorer import Scorer, output_names
from onnxloom.tables.sessions import parts_of
from onnxloom.tables.stream import Progress, score_files
from onnxloom.tables.writing.array_results import deliver, save_arrays
from onnxloom.tables.writing.labels import class_labels
from onnxloom.tables.writing.sinks import Destination


@dataclass(frozen=True)
class ScoringJob:
    """`session` returns no dict per row. The other fields are as in `score`."""

    session: InferenceSession
    data: Sequence[str]
    options: CsvOptions
    destination: Destination
    keep: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    prefix: str = ""
    batch_rows: int | None = None
    scheduler: str | None = None

    def run(self, progress: Progress) -> None:
        arrays, target = array_path(self.data), self.destination.path
        paths = [arrays] if arrays else table_paths(self.data)
        rejects = self.destination.rejects
        for written in filter(None, (target, rejects)):
            _check_not_replaced(paths, written)
        if rejects and target and rejects.resolve().is_relative_to(target.resolve()):
            raise OnnxLoomError(f"The result would replace the rejects {quoted(rejects)}. Write them somewhere else.")
        to_arrays = target if target is not None and target.suffix.lower() in ARRAY_SUFFIXES else None
        if arrays or to_arrays:
            self._run_whole(to_arrays)
            return
        scorer = Scorer(
            self.session,
            keep=self.keep,
            columns=self.columns,
            outputs=self.outputs,
            prefix=self.prefix,
            batch_rows=self.batch_rows,
        )
        if self.scheduler is None:
            score_files(scorer, paths, self.options, self.destination, progress)
        else:
            from onnxloom.tables.spread.cluster import score_on_cluster

            score_on_cluster(scorer, paths, self.options.marks, self.destination, self.scheduler, progress)

    def run_strictly(self, progress: Progress) -> None:
        """A warning about the data fails the job. A result that is to be printed is held back until the end."""
        with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
            warnings.simplefilter("error", UserWarning)
            path = self.destination.path or Path(folder, "result.csv")
            try:
                replace(self, destination=replace(self.destination, path=path)).run(progress)
            except UserWarning as notice:
                raise FeedError(f"{notice} With --strict, no result is written.") from None
            if self.destination.path is None:
                with path.open("rb") as result:
                    shutil.copyfileobj(result, sys.stdout.buffer)

    def _run_whole(self, array_file: Path | None) -> None:
        if self.scheduler is not None:
            raise OnnxLoomError("A cluster reads Parquet and writes Parquet or CSV, not arrays.")
        if self.destination.rejects is not None:
            raise OnnxLoomError("Rows are rejected only from a table that is scored into a table, not with arrays.")
        graph, _, model = parts_of(self.session)
        defaults = [name for name in graph.input_names if name in graph.initializers]
        inputs, names = required_inputs(model), output_names(graph.output_names, self.outputs)
        notices = Notices()
        look_at = partial(notices.look_at, known=known_categories(graph, inputs))
        options = {"keep": self.keep, "columns": self.columns, **asdict(self.options)}
        feeds = read_feeds(inputs, self.data, optional=defaults, look_at=look_at, **options)
        results = dict(zip(names, self.session.run(names, feeds), strict=True))
        notices.warn()
        if array_file:
            save_arrays({self.prefix + name: value for name, value in results.items()}, array_file)
        else:
            deliver(results, class_labels(graph), self.prefix, self.destination)


def _check_not_replaced(paths: Sequence[Path], target: Path) -> None:
    for path in paths:
        if path.resolve().is_relative_to(target.resolve()):
            raise OnnxLoomError(f"The result would replace the data {quoted(path)}. Write it somewhere else.")
