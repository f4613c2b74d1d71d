"""One choice of outputs on the compiled engine, with the checks on the way in and out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from onnxloom.errors import RunError
from onnxloom.executable.feeds import Declared, checked_feeds
from onnxloom.executable.plan import AssumptionError, Observer
from onnxloom.executable.shortcut import Shortcut
from onnxloom.runtime.compiled import CompiledGraph, Served
from onnxloom.values import Value

if TYPE_CHECKING:
    from onnxloom.runtime.program import NumpyProgram


class CompiledProgram:
    """Gives the outputs of `compiled` at `positions`. `as_written` gives them on NumPy, and words any error.

    If it shares a larger graph, that may meet troubles that these outputs do not. They are then compiled `alone`.
    """

    def __init__(
        self,
        compiled: CompiledGraph,
        inputs: Sequence[Declared],
        positions: tuple[int, ...],
        as_written: Callable[[], NumpyProgram],
        alone: Callable[[], CompiledProgram] | None = None,
    ) -> None:
        self._compiled, self._inputs, self._positions, self._as_written = compiled, inputs, positions, as_written
        self._alone = alone
        # One attribute, since threads replace both at once.
        self._last: tuple[Served, Shortcut] | None = None

    def run(self, feeds: Mapping[str, Value], observer: Observer | None = None) -> list[Value]:
        last = self._last
        if last is not None and observer is None and (results := last[1].run(feeds)) is not None:
            return results
        inputs = checked_feeds(self._inputs, feeds)
        fitting = last[0] if last is not None and last[1].has_noted(inputs) else None
        try:
            served, results = self._compiled.run(inputs, self._positions, observer, fitting)
        except (AssumptionError, RunError) as error:
            if self._alone is None and isinstance(error, RunError):
                self._as_written().blame_sizes(error, inputs)
                raise
            reason = str(error)
        else:
            if last is None or served is not last[0]:
                executable, names = served.loaded.executable, [info.name for info in self._inputs]
                shortcut = Shortcut(executable, served.plan(self._positions), names, is_general=served.is_general)
                self._last = last = served, shortcut
            if served is not fitting:
                last[1].note(inputs)
            return last[1].owned(results, inputs)
        if self._alone is not None:
            return self._alone().run(feeds, observer)
        written = self._as_written()
        results = written.execute(checked_feeds(written.graph.inputs, feeds), observer, reason)
        # Native code is right to refuse a cache that outgrows its memory, and the caller is about to say so.
        if all(results[place].shape == feeds[name].shape for place, name in self._compiled.donated.items()):
            self._compiled.engine.warn_of_numpy("The graph", reason)
        return results
