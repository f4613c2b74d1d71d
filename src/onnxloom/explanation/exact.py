"""Exact values of a model that is a sum of forests and of functions of one column each."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from onnxloom.errors import FeedError
from onnxloom.explanation.forest_values import ForestValues
from onnxloom.explanation.owners import Probe, products_with_zero
from onnxloom.explanation.running import Feeds, Runner, count_players
from onnxloom.explanation.target import Target
from onnxloom.explanation.terms import Forest, NotAdditiveError, Separate, find_terms
from onnxloom.forests.shapley_plan import Member, UnplannableError
from onnxloom.graph.model import ValueInfo
from onnxloom.passes.prune import prune
from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.values import Tensor

_TRIAL_ROWS = 3


class Exact:
    """Raises NotAdditiveError if the model is no such sum."""

    def __init__(self, runner: Runner, target: Target, players: Mapping[str, Tensor], background: Feeds) -> None:
        self._runner, self._shape = runner, (count_players(players), len(target.outputs))
        separate, forests, self._zeros = _terms(runner.on("numpy"), target, players, background)
        self.method = "tree" if forests else "linear"
        self._separate = [_by_player(term) for term in separate]
        # Forests that read the same value share its columns.
        owners = {forest.name: forest.players for forest in forests}
        self._features, self._names = list(owners), [*owners, *(term.name for term in separate), *self._zeros]
        found = runner.matrices(self._names, background)
        if fault := self._spreading(found):
            raise NotAdditiveError(f"the background has {fault}")
        self._means = [found[term.name][:, term.elements].mean(axis=0, dtype=np.float64) for term in self._separate]
        self._forests = None
        if forests:
            firsts = dict(zip(owners, np.cumsum([0, *map(len, owners.values())]).tolist(), strict=False))
            members = [Member(forest.table, firsts[forest.name], forest.mixing) for forest in forests]
            player_of, features = np.concatenate([*owners.values()]), self._matrix(found)
            try:
                self._forests = ForestValues(
                    members, player_of, self._shape[0], features, runner.threads, runner.engine
                )
            except UnplannableError as error:
                raise NotAdditiveError(str(error)) from None

    def __call__(self, feeds: Feeds) -> tuple[Tensor, None]:
        found = self._runner.matrices(self._names, feeds)
        if fault := self._spreading(found):
            raise FeedError(f"A row has {fault}. Fill it, or leave the row out.")
        values = self._forests(self._matrix(found)) if self._forests else np.zeros((count_rows(feeds), *self._shape))
        for term, mean in zip(self._separate, self._means, strict=True):
            players, starts = np.unique(term.players, return_index=True)
            change = found[term.name][:, term.elements] - mean
            for output, weights in enumerate(term.weights.T):
                parts = change * weights
                values[:, players, output] += (
                    parts if starts.size == weights.size else np.add.reduceat(parts, starts, 1)
                )
        return values, None

    @cached_property
    def size_of_terms(self) -> Tensor | int:
        """Large terms that cancel leave their rounding in the model's answer."""
        pairs = zip(self._separate, self._means, strict=True)
        return sum(np.abs(mean) @ np.abs(term.weights) for term, mean in pairs)

    def _spreading(self, found: Mapping[str, Tensor]) -> str | None:
        nodes = (self._runner.model.graph.producers[name] for name in self._zeros if found[name].any())
        return next((f"a missing or infinite value, which the {node} spreads to other columns" for node in nodes), None)

    def _matrix(self, found: Mapping[str, Tensor]) -> Tensor:
        parts = [found[name] for name in self._features]
        dtype = np.float32 if all(part.dtype == np.float32 for part in parts) else np.float64
        return np.ascontiguousarray(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1, dtype=dtype), dtype)


def _by_player(term: Separate) -> Separate:
    order = np.argsort(term.players, kind="stable")
    return Separate(term.name, term.elements[order], term.players[order], term.weights[order])


def _terms(
    runner: Runner, target: Target, players: Mapping[str, Tensor], background: Feeds
) -> tuple[list[Separate], list[Forest], list[str]]:
    """The terms, and the values that must be zero for them to hold."""
    if runner.fixed_rows not in (None, 1):
        raise NotAdditiveError(f"it takes batches of {runner.fixed_rows} rows only")
    graph = prune(replace(runner.model.graph, outputs=(ValueInfo(target.name),)))
    if own := next((node for node in graph.nodes if (node.domain, node.op_type) in runner.operators), None):
        raise NotAdditiveError(f"the {own} has a kernel of your own")
    names, count = list(graph.producers) or [target.name], runner.fixed_rows or _TRIAL_ROWS
    one, some = (take_rows(background, np.arange(size) % count_rows(background)) for size in (1, count))
    one, some = (feeds | dict(zip(names, runner.values(names, feeds), strict=True)) for feeds in (one, some))

    def has_rows(name: str) -> bool:
        alone, together = one[name], some[name]
        if not isinstance(alone, np.ndarray) or alone.dtype == object or together.size != count * alone.size:
            return False
        return count == 1 or (alone.shape[:1] == (1,) and together.shape[0] == count)

    try:
        return *find_terms(Probe(graph, one, players, ()), target.name, target.mixing, has_rows), []
    except NotAdditiveError:
        if not (zeros := [name for name in products_with_zero(graph) if has_rows(name)]):
            raise
    return *find_terms(Probe(graph, one, players, zeros), target.name, target.mixing, has_rows), zeros
