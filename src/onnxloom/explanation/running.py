"""Computes any values of a model, a row of each for every row that is fed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from onnxloom.errors import OnnxLoomError
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.passes.extract import with_double_outputs_declared
from onnxloom.passes.prune import prune
from onnxloom.runtime.planner import Operators
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.batches import count_rows, fixed_rows, joined_runs, run_in_batches, take_rows, with_open_rows
from onnxloom.tables.writing.results import as_rows
from onnxloom.values import Tensor, TensorType, Value

Feeds: TypeAlias = Mapping[str, Tensor]


def count_players(players: Mapping[str, Tensor]) -> int:
    """`players` has, for one row of each input, the number of the column to which each element belongs."""
    return 1 + max(int(own.max()) for own in players.values())


class Runner:
    """`operators` are a user's own kernels. With `is_alone`, no two rows share a batch."""

    def __init__(
        self, model: Model, operators: Operators, threads: int | None, engine: str = "compiled", is_alone: bool = False
    ) -> None:
        self.model, self.operators, self.threads, self.engine = model, operators, threads, engine
        self.is_alone = is_alone
        self._sessions: dict[tuple[str, ...], InferenceSession] = {}
        required = (info for info in model.graph.inputs if info.name not in model.graph.initializers)
        self.fixed_rows = fixed_rows(required)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.model, self.operators, self.threads, self.engine, self.is_alone)

    def on(self, engine: str) -> "Runner":
        return Runner(self.model, self.operators, self.threads, engine, self.is_alone)

    def alone(self) -> "Runner":
        other = Runner(self.model, self.operators, self.threads, self.engine, True)
        other._sessions = self._sessions
        return other

    def values(self, names: Sequence[str], feeds: Feeds) -> list[Value]:
        """As the model gives them."""
        if (session := self._sessions.get(key := tuple(names))) is None:
            graph = replace(with_double_outputs_declared(self.model.graph), outputs=tuple(map(ValueInfo, names)))
            model = replace(self.model, graph=prune(graph))
            session = InferenceSession(model, engine=self.engine, threads=self.threads, operators=self.operators)
            self._sessions[key] = session
        return session.run(None, feeds)

    def matrices(self, names: Sequence[str], feeds: Feeds) -> dict[str, Tensor]:
        found = {name: as_rows(name, feeds[name], count_rows(feeds)) for name in names if name in feeds}
        if not (computed := [name for name in dict.fromkeys(names) if name not in feeds]):
            return found

        def run(batch: Feeds, count: int) -> dict[str, Tensor]:
            values = zip(computed, self.values(computed, batch), strict=True)
            return {name: as_rows(name, value, count) for name, value in values}

        if not self.is_alone:
            return found | run_in_batches(run, feeds, self.fixed_rows)
        rows = (take_rows(feeds, slice(row, row + 1)) for row in range(count_rows(feeds)))
        return found | joined_runs([run_in_batches(run, row, self.fixed_rows) for row in rows])

    def for_any_batch(self, names: Sequence[str], sample: Feeds) -> "Runner":
        """Many models declare a batch of one size, and can take any. That is tried on `sample`."""
        if self.fixed_rows is None:
            return self
        graph = self.model.graph
        inputs = tuple(info if info.name in graph.initializers else with_open_rows(info) for info in graph.inputs)
        declared = (info for info in graph.value_info if isinstance(info.type, TensorType))
        dtypes = tuple(replace(info, type=replace(info.type, shape=None)) for info in declared)  # type: ignore[type-var]
        model = replace(self.model, graph=replace(graph, inputs=inputs, value_info=dtypes))
        relaxed = Runner(model, self.operators, self.threads, self.engine)
        sample = take_rows(sample, np.arange(self.fixed_rows + 2) % count_rows(sample))
        wanted = self.matrices(names, sample)
        try:
            got = relaxed.matrices(names, sample)
        except OnnxLoomError:
            return self
        return relaxed if all(_agree(got[name], wanted[name]) for name in names) else self


def _agree(got: Tensor, wanted: Tensor) -> bool:
    size = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
    return got.shape == wanted.shape and np.allclose(got, wanted, 1e-4, 1e-6 * float(size), equal_nan=True)
