"""Scores files of any size in constant memory: one thread reads and writes, while others cast, score and encode."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from onnxloom.errors import OnnxLoomError
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.ledger import open_ledger
from onnxloom.tables.reading.csv_layout import CsvOptions
from onnxloom.tables.reading.sources import open_tables
from onnxloom.tables.rejects import score_run
from onnxloom.tables.scorer import Scorer
from onnxloom.tables.sessions import parts_of
from onnxloom.tables.writing.sinks import Destination, open_sink

# Told the rows written so far, and the share of the job that they are.
Progress: TypeAlias = Callable[[int, float], None]
Item = TypeVar("Item")

# The one reader cannot keep more of them busy, and a slow model spreads each batch over the cores by itself.
_MOST_WORKERS = 4


def score_files(
    scorer: Scorer, paths: Sequence[Path], options: CsvOptions, destination: Destination, progress: Progress
) -> None:
    workers, rejecting = min(parts_of(scorer.session).threads, _MOST_WORKERS), destination.rejects is not None
    with open_sink(destination) as sink, open_ledger(destination) as ledger, ThreadPoolExecutor(workers) as pool:

        def scored(batch: tuple[Rows, float]) -> tuple[Any, ...]:
            rows, share = batch
            table, notices, rejects = score_run(scorer, rows, rejecting)
            return sink.encode(table), share, len(rows), notices, rejects

        batches = _batches(scorer, paths, options, rejecting)
        window = workers + 1 if workers > 1 else 1
        for encoded, share, *account in in_order(lambda batch: pool.submit(scored, batch), batches, window):
            sink.write(encoded)
            ledger.add(*account)
            progress(ledger.rows, share)


def in_order(submit: Callable[[Item], Any], items: Iterable[Item], window: int) -> Iterator[Any]:
    """The results of the futures that `submit` makes, in order, with at most `window` of them under way."""
    pending: deque[Any] = deque()
    remaining = iter(items)
    try:
        while True:
            try:
                pending.append(submit(next(remaining)))
            except StopIteration:
                break
            except OnnxLoomError:
                # A fault in an earlier row is the one to report.
                for future in pending:
                    future.result()
                raise
            if len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def _batches(scorer: Scorer, paths: Sequence[Path], options: CsvOptions, lenient: bool) -> Iterator[tuple[Rows, float]]:
    sizes = [path.stat().st_size for path in paths]
    total, before = sum(sizes) or 1, 0
    for size, file in zip(sizes, open_tables(paths, scorer.request, options, lenient), strict=True):
        for rows in file.batches(scorer.batch_rows):
            for part in rows.split(2 * scorer.batch_rows):
                yield part, (before + file.done * size) / total
        before += size
