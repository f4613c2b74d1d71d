"""Counts the rows of a job, writes its rejects, and gives its notices at the end."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pyarrow as pa

from onnxloom.errors import FeedError, quoted
from onnxloom.reports import counted
from onnxloom.tables.columns.notices import Notices
from onnxloom.tables.rejects import REASON
from onnxloom.tables.writing.sinks import CsvSink, Destination, ParquetSink, open_sink


class Ledger:
    """Accounts for every row that was read."""

    def __init__(self, sink: CsvSink | ParquetSink | None) -> None:
        self._sink = sink
        self.notices, self.rows, self.rejected, self.first_reason = Notices(), 0, 0, ""

    def add(self, rows: int, notices: Notices, rejects: pa.Table | None) -> None:
        self.notices.merge(notices)
        if self._sink is not None and rejects is not None and (len(rejects) or not self.rows):
            self._sink.write(self._sink.encode(rejects))
            self.rejected += len(rejects)
            if len(rejects) and not self.first_reason:
                self.first_reason = rejects.column(rejects.column_names.index(REASON))[0].as_py()
        self.rows += rows


@contextmanager
def open_ledger(destination: Destination) -> Iterator[Ledger]:
    """To be left before the result takes its place, because a job that rejects too much has failed."""
    with ExitStack() as stack:
        path = destination.rejects
        ledger = Ledger(stack.enter_context(open_sink(replace(destination, path=path))) if path else None)
        yield ledger
    ledger.notices.warn()
    if ledger.rejected:
        share = f"{ledger.rejected:,} of {counted(ledger.rows, 'row')}"
        message = f"Rejected {share}, which {quoted(path)} lists. The first: {ledger.first_reason}"
        if ledger.rejected == ledger.rows:
            raise FeedError(message)
        if ledger.rejected / ledger.rows > destination.max_rejected:
            raise FeedError(f"{message} That is more than --max-rejected {destination.max_rejected:g} allows.")
        warnings.warn(message, stacklevel=1)
