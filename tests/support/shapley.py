"""Shapley values by their definition, sharing no code with the product."""

import itertools
import math

import numpy as np


def brute_force(predict, rows, background):
    """[rows, players, outputs]. The players are the columns of the matrices in the dict `rows`, in order."""
    players = [(name, column) for name, value in rows.items() for column in range(value.shape[1])]
    coalitions = list(itertools.product((False, True), repeat=len(players)))
    n_rows, n_background = (len(next(iter(feeds.values()))) for feeds in (rows, background))
    mixed = {name: np.tile(value, (len(coalitions), n_rows, 1, 1)) for name, value in background.items()}
    for number, coalition in enumerate(coalitions):
        for name, column in itertools.compress(players, coalition):
            mixed[name][number, :, :, column] = rows[name][:, column, None]
    outputs = np.asarray(predict({name: value.reshape(-1, value.shape[-1]) for name, value in mixed.items()}), float)
    worth = dict(zip(coalitions, outputs.reshape(len(coalitions), n_rows, n_background, -1).mean(axis=2), strict=True))
    values = np.zeros((len(players), *worth[coalitions[0]].shape))
    for coalition, player in itertools.product(coalitions, range(len(players))):
        if not coalition[player]:
            joined = (*coalition[:player], True, *coalition[player + 1 :])
            values[player] += (worth[joined] - worth[coalition]) / math.comb(len(players) - 1, sum(coalition))
    return values.transpose(1, 0, 2) / len(players)
