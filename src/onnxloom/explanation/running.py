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
from onnxloom.tables.writing.results import as_rows
from onnxloom.values import Tensor, TensorType, Value

Feeds: TypeAlias = Mapping[str, Tensor]


def count_rows(feeds: Feeds) -> int:
    return len(next(iter(feeds.values())))


def count_players(players: Mapping[str, Tensor]) -> int:
    """`players` has, for one row of each input, the number of the column to which each element belongs."""
    return 1 + max(int(own.max()) for own in players.values())


def picked(feeds: Feeds, rows: slice | Tensor) -> dict[str, Tensor]:
    return {name: value[rows] for name, value in feeds.items()}


class Runner:
    """`operators` are a user's own kernels."""

    def __init__(self, model: Model, operators: Operators, threads: int | None, engine: str = "compiled") -> None:
        self.model, self.operators, self.threads, self.engine = model, operators, threads, engine
        self._sessions: dict[tuple[str, ...], InferenceSession] = {}
        required = (info for info in model.graph.inputs if info.name not in model.graph.initializers)
        self.fixed_rows = next(filter(None, map(_fixed_rows, required)), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.model, self.operators, self.threads, self.engine)

    def on(self, engine: str) -> "Runner":
        return Runner(self.model, self.operators, self.threads, engine)

    def values(self, names: Sequence[str], feeds: Feeds) -> list[Value]:
        """As the model gives them."""
        if (session := self._sessions.get(key := tuple(names))) is None:
            graph = replace(with_double_outputs_declared(self.model.graph), outputs=tuple(map(ValueInfo, names)))
            model = replace(self.model, graph=prune(graph))
            session = InferenceSession(model, engine=self.engine, threads=self.threads, operators=self.operators)
            self._sessions[key] = session
        return session.run(None, feeds)

    def matrices(self, names: Sequence[str], feeds: Feeds) -> dict[str, Tensor]:
        count, size = count_rows(feeds), self.fixed_rows
        found = {name: as_rows(name, feeds[name], count) for name in names if name in feeds}
        if not (computed := [name for name in dict.fromkeys(names) if name not in feeds]):
            return found
        # For a model that takes batches of one size, the last row fills up the last batch.
        batches = (np.minimum(np.arange(size) + start, count - 1) for start in range(0, count, size)) if size else None
        runs = [self.values(computed, picked(feeds, rows)) for rows in batches or [slice(None)]]
        for name, parts in zip(computed, zip(*runs, strict=True), strict=True):
            matrices = [as_rows(name, part, size or count) for part in parts]
            found[name] = np.concatenate(matrices)[:count] if size else matrices[0]
        return found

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
        sample = picked(sample, np.arange(self.fixed_rows + 2) % count_rows(sample))
        wanted = self.matrices(names, sample)
        try:
            got = relaxed.matrices(names, sample)
        except OnnxLoomError:
            return self
        agree = (got[n].shape == wanted[n].shape and np.allclose(got[n], wanted[n], 1e-4, 1e-6, True) for n in names)
        return relaxed if all(agree) else self


def _fixed_rows(info: ValueInfo) -> int | None:
    size = info.type.shape[0] if isinstance(info.type, TensorType) and info.type.shape else None
    return size if isinstance(size, int) and size > 0 else None


def with_open_rows(info: ValueInfo) -> ValueInfo:
    if not (isinstance(info.type, TensorType) and info.type.shape):
        return info
    return replace(info, type=replace(info.type, shape=("rows", *info.type.shape[1:])))
