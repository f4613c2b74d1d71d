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
    from onnxloom.runtime.program import Program


class CompiledProgram:
    """Gives the outputs of `compiled` at `positions`. `as_written` gives them on NumPy, and words any error.

    If it is `sharing` a larger graph, that may need inputs or meet troubles that these outputs do not.
    """

    def __init__(
        self,
        compiled: CompiledGraph,
        inputs: Sequence[Declared],
        positions: tuple[int, ...],
        as_written: Callable[[], Program],
        *,
        sharing: bool = False,
    ) -> None:
        self._compiled, self._inputs, self._positions, self._as_written = compiled, inputs, positions, as_written
        self._sharing = sharing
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
        except AssumptionError as error:
            reason = str(error)
        except RunError as error:
            if not self._sharing:
                self._as_written().blame_sizes(error, inputs)
                raise
            reason = "a node that other outputs need fails"
        else:
            if last is None or served is not last[0]:
                names = [info.name for info in self._inputs]
                self._last = last = (
                    served,
                    Shortcut(served.loaded.executable.program, served.plan(self._positions), names),
                )
            if served is not fitting:
                last[1].note(inputs)
            return last[1].owned(results, inputs)
        program = self._as_written()
        return program.execute(checked_feeds(program.graph.inputs, feeds), observer, reason)
