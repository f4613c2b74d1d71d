"""One choice of outputs on the compiled engine, with the checks on the way in and out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from onnxloom.errors import RunError
from onnxloom.executable.feeds import Declared, checked_feeds
from onnxloom.executable.plan import AssumptionError, Observer, picker
from onnxloom.executable.results import owned
from onnxloom.runtime.compiled import CompiledGraph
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
        self._pick, self._sharing = picker([info.name for info in inputs]), sharing
        self._unchecked: Callable[[Sequence[Value]], list[Value]] | None = None
        self._served: object = None

    def run(self, feeds: Mapping[str, Value], observer: Observer | None = None) -> list[Value]:
        # Native code checks the feeds as it reads them. Whatever it refuses takes the long way.
        if self._unchecked is not None and observer is None:
            try:
                return self._unchecked(self._pick(feeds))
            except (AssumptionError, KeyError):
                pass
        inputs = checked_feeds(self._inputs, feeds)
        try:
            results = owned(self._compiled.run(inputs, self._positions, observer), inputs)
        except AssumptionError as error:
            reason = str(error)
        except RunError as error:
            if not self._sharing:
                self._as_written().blame_sizes(error, inputs)
                raise
            reason = "a node that other outputs need fails"
        else:
            self._follow()
            return results
        program = self._as_written()
        return program.execute(checked_feeds(program.graph.inputs, feeds), observer, reason)

    def _follow(self) -> None:
        """Prepares for more feeds like the last."""
        if (served := self._compiled.latest) is not None and served is not self._served:
            self._served, plan = served, served.plan(self._positions)
            self._unchecked = plan.run if served.loaded.is_self_sufficient(plan) else None
