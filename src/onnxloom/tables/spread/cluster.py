"""Scores partitioned Parquet on a Dask cluster whose workers see the same files."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from distributed import Client, KilledWorker
from distributed.client import FutureCancelledError

from onnxloom.errors import FeedError, OnnxLoomError, RunError, quoted
from onnxloom.tables.columns.matching import Request
from onnxloom.tables.columns.notices import Notices
from onnxloom.tables.ledger import open_ledger
from onnxloom.tables.reading.csv_layout import CsvOptions
from onnxloom.tables.reading.parquet_file import ParquetFile
from onnxloom.tables.reading.sources import is_parquet, open_tables
from onnxloom.tables.rejects import Scored, score_run
from onnxloom.tables.scorer import Scorer
from onnxloom.tables.spread.shipment import Shipment
from onnxloom.tables.stream import Progress, in_order
from onnxloom.tables.writing.sinks import Destination, open_sink, part_path, replacing_parts

_ROWS_PER_TASK = 1 << 18
_CONNECT_SECONDS = 10
_WORKER_SECONDS = 60
_TASKS_PER_THREAD = 3


class _Task(NamedTuple):
    path: Path
    request: Request
    groups: list[int]
    rows: int


def score_on_cluster(
    scorer: Scorer,
    paths: Sequence[Path],
    na: tuple[str, ...],
    destination: Destination,
    address: str,
    progress: Progress,
) -> None:
    """Workers write a folder's parts themselves. For a single file, their results stream through this process."""
    tasks = list(_tasks(paths, scorer.request))
    total, rejecting = sum(task.rows for task in tasks), destination.rejects is not None
    with _connected(address) as client, ExitStack() as stack:
        folder = stack.enter_context(replacing_parts(destination.folder)) if destination.folder else None
        sink = None if folder else stack.enter_context(open_sink(destination))
        ledger, shipment = stack.enter_context(open_ledger(destination)), Shipment.of(scorer)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # Submitted, not scattered: the scheduler can then replace it if the worker that holds it dies.
            shared = client.submit(_unchanged, shipment, key=shipment.token)
        work = (
            (shared, task, na, rejecting, folder and part_path(folder, number)) for number, task in enumerate(tasks)
        )
        window = _TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
        results = in_order(lambda arguments: client.submit(_score_task, *arguments, pure=False), work, window)
        for task, (table, notices, rejects) in zip(tasks, results, strict=True):
            if sink:
                sink.write(sink.encode(table))
            ledger.add(task.rows, notices, rejects)
            progress(ledger.rows, ledger.rows / (total or 1))


def _tasks(paths: Sequence[Path], request: Request) -> Iterator[_Task]:
    if others := [path for path in paths if not is_parquet(path)]:
        raise FeedError(f"A cluster scores Parquet files, and {quoted(others[0])} is not one.")
    for file in open_tables([path.absolute() for path in paths], request, CsvOptions()):
        assert isinstance(file, ParquetFile)
        groups: list[int] = []
        rows = 0
        for group, size in enumerate(file.group_sizes):
            if rows >= _ROWS_PER_TASK:
                yield _Task(file.path, file.request, groups, rows)
                groups, rows = [], 0
            groups.append(group)
            rows += size
        yield _Task(file.path, file.request, groups, rows)


@contextmanager
def _connected(address: str) -> Iterator[Client]:
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OnnxLoomError(f"Cannot reach a Dask scheduler at {quoted(address)}: {error}.") from None
    with client:
        try:
            client.wait_for_workers(1, _WORKER_SECONDS)
        except TimeoutError:
            raise OnnxLoomError(f"The scheduler at {quoted(address)} has no workers.") from None
        try:
            yield client
        except KilledWorker:
            raise RunError("One part of the data killed every worker that tried it. Give them more memory.") from None
        except FutureCancelledError:
            raise RunError(f"The scheduler at {quoted(address)} went away or cancelled the job.") from None


def _unchanged(shipment: Shipment) -> Shipment:
    return shipment


def _score_task(shipment: Shipment, task: _Task, na: tuple[str, ...], rejecting: bool, part: Path | None) -> Scored:
    """Safe to run twice: a part is written whole, under the same name. The table is then None."""
    scorer, notices, tables, rejects = shipment.open(), Notices(), [], []
    with open_sink(Destination(part)) if part else nullcontext() as sink:
        for rows in ParquetFile(task.path, task.request, na).batches(scorer.batch_rows, task.groups):
            scored = score_run(scorer, rows, rejecting)
            notices.merge(scored.notices)
            rejects.append(scored.rejects)
            if sink:
                sink.write(sink.encode(scored.table))
            else:
                tables.append(scored.table)
    return Scored(None if part else pa.concat_tables(tables), notices, pa.concat_tables(rejects) if rejecting else None)
