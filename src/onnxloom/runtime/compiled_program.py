"""One choice of outputs on the compiled engine, with the checks on the way in and out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from onnxloom.errors import RunError
from onnxloom.executable.feeds import Declared, checked_feeds
from onnxloom.executable.load import fits
from onnxloom.executable.plan import AssumptionError, Observer
from onnxloom.executable.results import owned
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
        self._shortcut: Shortcut | None = None
        self._served: Served | None = None

    def run(self, feeds: Mapping[str, Value], observer: Observer | None = None) -> list[Value]:
        if self._shortcut is not None and observer is None and (results := self._shortcut.run(feeds)) is not None:
            return results
        inputs = checked_feeds(self._inputs, feeds)
        try:
            if observer is None and (results := self._run_as_before(inputs)) is not None:
                return results
            results = owned(self._compiled.run(inputs, self._positions, observer), inputs)
        except AssumptionError as error:
            reason = str(error)
        except RunError as error:
            if not self._sharing:
                self._as_written().blame_sizes(error, inputs)
                raise
            reason = "a node that other outputs need fails"
        else:
            self._follow(inputs)
            return results
        program = self._as_written()
        return program.execute(checked_feeds(program.graph.inputs, feeds), observer, reason)

    def _run_as_before(self, inputs: Sequence[Value]) -> list[Value] | None:
        """Inputs of the last ones' types fit the same executable, unless their values break a guard."""
        served, shortcut = self._served, self._shortcut
        if served is None or shortcut is None or not shortcut.has_noted(inputs):
            return None
        try:
            with served.context():
                return shortcut.run_checked(inputs)
        except AssumptionError:
            return None

    def _follow(self, inputs: Sequence[Value]) -> None:
        """Prepares for more feeds like these."""
        served, shortcut = self._compiled.latest, self._shortcut
        assert served is not None
        if shortcut is None or served is not self._served:
            names = [info.name for info in self._inputs]
            shortcut = Shortcut(served.loaded.executable.program, served.plan(self._positions), names)
            self._served, self._shortcut = served, shortcut
        # Another thread may have run another executable meanwhile.
        if fits(served.loaded.executable.variant, inputs):
            shortcut.note(inputs)
