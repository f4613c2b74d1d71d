"""Every value of one run."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from onnxloom.errors import OnnxLoomError, RunError
from onnxloom.inspection.feeding import ColumnOptions, fed
from onnxloom.inspection.runs.compiled_fault import CompiledFault, compiled_fault
from onnxloom.inspection.runs.own_nodes import OwnNodes
from onnxloom.inspection.runs.recorder import Filters, Recorder
from onnxloom.inspection.runs.records import INITIALIZER, NonFinite, TracedValue, inputs_table
from onnxloom.inspection.values import SUMMARY_HEADERS, ValueSummary
from onnxloom.reports import Block, Note, Report, Table, counted, number, plain
from onnxloom.values import Value

__all__ = ["ColumnOptions", "Filters", "Trace", "record_trace"]

if TYPE_CHECKING:
    from onnxloom.runtime.session import InferenceSession


class Trace(Report, Mapping[str, Value]):
    """Maps each key to its value, in the order of the run. `records` has the summaries and where each value arose.

    `first_non_finite` is the first fed or computed value whose NaN or infinity reaches an output, and `first_nan` the
    first such with NaN. If no NaN reaches one, the first of all stands in. `absorbed` is the first infinity of the run
    if that reaches no output, as a mask's does not. `overflows` are the float16 values that pass 65,504. None of
    these heeds a filter. `compiled_fault` is set if the session's `run` gives other outputs.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, recorder: Recorder, error: RunError | None, fault: CompiledFault | None) -> None:
        self.records: Mapping[str, TracedValue] = recorder.records
        self.error, self.failure = error, recorder.fail() if error else None
        origins, nans = [s.origin for s in recorder.reaching], [s.nan for s in recorder.reaching if s.nan]
        for found in (*origins, *nans):
            found.reaches_output = True
        self.first_nan = min(nans, key=lambda found: found.order) if nans else recorder.first_nan_seen
        self.first_non_finite = origins[0] if origins else self.first_nan
        first = recorder.first_seen
        self.absorbed = first if first and not first.reaches_output and not first.value.summary.nan_count else None
        self.overflows, self.compiled_fault = list(recorder.overflows.values()), fault
        self.filtered_out, self._has_values = recorder.filtered_out, recorder.keep_values

    def __getitem__(self, key: str) -> Value:
        return self._value(self.records[key])

    def __contains__(self, key: object) -> bool:
        return key in self.records

    def __iter__(self) -> Iterator[str]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def summary(self, key: str) -> ValueSummary:
        return self.records[key].summary

    def iterations(self, name: str) -> list[Value]:
        """Each value that `name` took, in order."""
        return [self._value(record) for record in self._by_name[name]]

    @cached_property
    def _by_name(self) -> dict[str, list[TracedValue]]:
        found: dict[str, list[TracedValue]] = {}
        for record in self.records.values():
            found.setdefault(record.name, []).append(record)
        return found

    def _value(self, record: TracedValue) -> Value:
        if not self._has_values:
            raise OnnxLoomError("This trace kept summaries only. Use trace.summary(key), or trace with values=True.")
        return record.value

    def to_dict(self) -> dict[str, Any]:
        return {
            "values": plain(list(self.records.values())),
            "filtered_out": self.filtered_out,
            "first_non_finite": plain(self.first_non_finite),
            "first_nan": plain(self.first_nan),
            "absorbed": plain(self.absorbed),
            "overflows": plain(self.overflows),
            "compiled_fault": plain(self.compiled_fault),
            "error": self.error and str(self.error),
            "failure": plain(self.failure),
        }

    def blamed(self) -> dict[str, NonFinite]:
        """The first infinity and the first NaN, by those words."""
        firsts = filter(None, (self.first_non_finite, self.first_nan))
        return {"NaN" if found is self.first_nan else "infinity": found for found in firsts}

    def findings(self, rows: int | None = None) -> Iterator[Block]:
        """What went wrong in the run, or that nothing did."""
        if self.error:
            text = f"The run stopped: {self.error}"
            yield Note(text, self.failure.place) if self.failure else text
            if self.failure:
                yield from inputs_table(self.failure.inputs, self.failure.place.path)
        elif self.first_non_finite is None:
            subject = "On NumPy, no" if self.compiled_fault else "No"
            yield f"{subject} {'output' if self.absorbed else 'value'} holds NaN or an infinity."
        for what, found in self.blamed().items():
            ending = "" if found.reaches_output or self.error else " It reaches no output as NaN."
            yield Note(f"First {what}: {found}.{ending}", found.value.place)
            yield from inputs_table(found.inputs, found.value.path)
        if self.absorbed:
            yield Note(f"This reaches no output, and may be a mask: {self.absorbed}.", self.absorbed.value.place)
        if self.overflows:
            yield (
                f"{counted(len(self.overflows), 'float16 value')} would pass 65,504 and overflow on a GPU. "
                "Here, float32 flows between the nodes."
            )
            shown = self.overflows[:rows]
            cells = [
                (o.value.key, o.value.operator, f"{o.count:,} of {o.value.summary.size:,}", number(o.peak))
                for o in shown
            ]
            headers = ("past 65,504", "from", ">elements", ">largest")
            yield Table(headers, cells, len(self.overflows) - len(shown), [o.value.place for o in shown])
        if self.compiled_fault:
            yield from self.compiled_fault.blocks()

    def listing(self, rows: int | None = None) -> Iterator[Block]:
        records = [record for record in self.records.values() if record.operator != INITIALIZER]
        records = records or list(self.records.values())
        shown = records[:rows]
        cells = [(record.key, record.operator, *record.summary.cells()) for record in shown]
        yield Table(("value", "from", *SUMMARY_HEADERS), cells, len(records) - len(shown), [r.place for r in shown])
        if self.filtered_out:
            yield f"The filters left out {counted(self.filtered_out, 'value')}."

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        # A terminal shows the end.
        yield from self.listing(rows)
        yield from self.findings(rows)


def record_trace(
    session: InferenceSession, data: Any, filters: Filters, partial: bool, columns: ColumnOptions
) -> Trace:
    """See `InferenceSession.trace`."""
    parsed = session._parsed
    feeds = fed(parsed.model, data, columns).feeds
    # The trace outlives the call, so it must not share memory with the caller's arrays.
    feeds = {name: copy.deepcopy(value) for name, value in feeds.items()}
    recorder = Recorder(OwnNodes(parsed.graph, parsed.running), filters, session._operators)
    try:
        ends = session._run_every_node(feeds, recorder)
    except RunError as error:
        if not partial:
            raise
        return Trace(recorder, error, None)
    recorder.note_stored(ends.items())
    return Trace(recorder, None, compiled_fault(session, feeds, ends) if session._engine == "compiled" else None)
