"""Shapley values of any model, from runs on mixtures of a row and a background row."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from onnxloom.explanation.running import Feeds, Runner, count_players
from onnxloom.explanation.target import Target
from onnxloom.tables.batches import count_rows
from onnxloom.values import Tensor

_DEFAULT_SAMPLES = 512
_FEW_PLAYERS, _MOST_MIXTURES = 8, 1 << 20
_MOST_RUNS_ALONE = 1 << 15
_MOST_ROWS_AT_ONCE, _MOST_CELLS_AT_ONCE = 1 << 14, 1 << 21


class _Mixer:
    def __init__(self, runner: Runner, target: Target, players: Mapping[str, Tensor], background: Feeds) -> None:
        self._runner, self._target, self._players, self._background = runner, target, players, background
        self.n_players, self.n_background = count_players(players), count_rows(background)
        self._step = max(min(_MOST_ROWS_AT_ONCE, _MOST_CELLS_AT_ONCE // sum(map(np.size, players.values()))), 1)

    def _worths(self, row: Feeds, count: int, mixtures: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
        """The outputs for `count` mixtures, a run at a time.

        Given some of their numbers, `mixtures` says which players come from `row`, and from where the others come.
        """
        for start in range(0, count, self._step):
            present, others = mixtures(np.arange(start, min(start + self._step, count)))
            feeds = {}
            for name, own in self._players.items():
                taken = present.take(own[0], axis=1)
                feeds[name] = np.where(taken, row[name], self._background[name].take(others, axis=0))
            yield self._target.of(self._runner, feeds)


def _each_row(feeds: Feeds) -> Iterator[Feeds]:
    return ({name: value[row : row + 1] for name, value in feeds.items()} for row in range(count_rows(feeds)))


class Enumerated(_Mixer):
    """Runs every coalition against every background row."""

    method = "enumerated"

    def __call__(self, feeds: Feeds) -> tuple[Tensor, None]:
        n = self.n_players
        members = (np.arange(1 << n)[:, None] >> np.arange(n) & 1).astype(bool)
        # The weight of joining a coalition of each size. The spare last one is never used.
        joining = np.array([1 / (n * math.comb(n - 1, size)) for size in range(n)] + [0])
        sizes = members.sum(axis=1, keepdims=True)
        weights = np.where(members, joining[sizes - 1], -joining[sizes]).T / self.n_background

        def mixtures(numbers: Tensor) -> tuple[Tensor, Tensor]:
            return members.take(numbers // self.n_background, axis=0), numbers % self.n_background

        values = []
        for row in _each_row(feeds):
            sums, done = np.zeros((1 << n, len(self._target.outputs))), 0
            for worths in self._worths(row, self.n_background << n, mixtures):
                first, last = done // self.n_background, (done + len(worths) - 1) // self.n_background
                starts = np.maximum(np.arange(first, last + 1) * self.n_background - done, 0)
                sums[first : last + 1] += np.add.reduceat(worths, starts)
                done += len(worths)
            values.append(weights @ sums)
        return np.array(values), None


class Sampled(_Mixer):
    """Turns a background row into the row, a player at a time, in a random order and in its reverse.

    Every row gets the same draws, so its values do not depend on its batch. With enough samples, each background row
    is used equally often. With fewer, a regression on the sum of the values makes up for the rows that were drawn.
    """

    method = "sampled"

    def __init__(
        self,
        runner: Runner,
        target: Target,
        players: Mapping[str, Tensor],
        background: Feeds,
        outputs: Tensor,
        samples: int,
        seed: int,
    ) -> None:
        """`outputs` are those of the background."""
        super().__init__(runner, target, players, background)
        random, pairs = np.random.default_rng(seed), -(-samples // 2)
        self._rounds = max(-(-pairs // self.n_background), 2) if pairs >= self.n_background else 0
        if self._rounds:
            self._starts = np.tile(np.arange(self.n_background), self._rounds)
        else:
            self._starts = random.choice(self.n_background, pairs, replace=False)
        turns = np.tile(np.arange(self.n_players, dtype=np.int32), (self._starts.size, 1))
        turns = random.permuted(turns, axis=1)
        self._turns = np.concatenate([turns, self.n_players - 1 - turns])
        self._surplus = outputs[self._starts] - outputs.mean(axis=0)

    def __call__(self, feeds: Feeds) -> tuple[Tensor, Tensor]:
        values, errors = zip(*(self._estimate(self._draws(row)) for row in _each_row(feeds)), strict=True)
        return np.array(values), np.array(errors)

    def _draws(self, row: Feeds) -> Tensor:
        """What each player adds, as [pairs, players, outputs]."""
        steps, pairs = self.n_players + 1, self._starts.size

        def mixtures(numbers: Tensor) -> tuple[Tensor, Tensor]:
            order, step = np.divmod(numbers, steps)
            return self._turns.take(order, axis=0) < step.astype(np.int32)[:, None], self._starts[order % pairs]

        worths = np.concatenate([*self._worths(row, 2 * pairs * steps, mixtures)]).reshape(2 * pairs, steps, -1)
        added = np.take_along_axis(np.diff(worths, axis=1), self._turns[:, :, None], axis=1)
        return (added[:pairs] + added[pairs:]) / 2

    def _estimate(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        mean, pairs = draws.mean(axis=0), len(draws)
        if self._rounds:
            by_round = draws.reshape(self._rounds, self.n_background, *mean.shape)
            return mean, np.sqrt(by_round.var(axis=0, ddof=1).mean(axis=0) / pairs)
        # The slopes add up to -1, so the values add up to the prediction less the mean of the whole background.
        offset = self._surplus.mean(axis=0)
        centred = (self._surplus - offset)[:, None]
        spread = np.square(centred).sum(axis=0)
        even = np.full(mean.shape, -1 / self.n_players)
        usable = spread > 1e-12 * np.square(self._surplus).sum(axis=0)
        slopes = np.divide(((draws - mean) * centred).sum(axis=0), spread, out=even, where=usable)
        variance = np.square(draws - mean - slopes * centred).sum(axis=0) / (pairs - 2)
        return mean - slopes * offset, np.sqrt(variance / pairs)


def by_mixtures(
    runner: Runner,
    target: Target,
    players: Mapping[str, Tensor],
    background: Feeds,
    outputs: Tensor,
    samples: int | None,
    seed: int,
) -> Enumerated | Sampled:
    """Enumerates if that takes few enough runs and no `samples` are asked for. `outputs` are the background's."""
    n_players, most = count_players(players), _MOST_RUNS_ALONE if runner.is_alone else _MOST_MIXTURES
    if samples is None and (n_players <= _FEW_PLAYERS or len(outputs) << n_players <= most):
        return Enumerated(runner, target, players, background)
    return Sampled(runner, target, players, background, outputs, samples or _DEFAULT_SAMPLES, seed)
