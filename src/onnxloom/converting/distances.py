"""Minkowski distances, with scikit-learn's order of operations, so that rounding parts two neighbours alike."""

from collections.abc import Iterable
from functools import partial, reduce
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from onnxloom.converting.writer import INT64, Matrix, elementwise
from onnxloom.values import Tensor

_POWERS = {"manhattan": 1, "cityblock": 1, "l1": 1, "euclidean": 2, "l2": 2, "chebyshev": np.inf, "infinity": np.inf}
# Up to here a whole power is a product, which is exact for whole numbers.
_MOST_FACTORS = 8


class Metric(NamedTuple):
    """A search compares reduced distances, which lack the last root. `weights` has one for each column."""

    power: float
    weights: Tensor | None = None

    @property
    def is_euclidean(self) -> bool:
        return self.power == 2 and self.weights is None

    @property
    def multiplies(self) -> bool:
        return self.power in range(1, _MOST_FACTORS + 1)

    def reduced(self, differences: Iterable[Matrix]) -> Matrix:
        """From the differences in each column."""
        terms = map(self.raised, differences)
        if self.weights is not None:
            terms = map(mul, terms, self.weights.tolist())
        return reduce(partial(elementwise, "Max" if self.power == np.inf else "Add"), terms)

    def reduced_to(self, rows: Matrix, points: Tensor) -> Matrix:
        return self.reduced(rows.take([place]) - cells for place, cells in enumerate(points.T))

    def lengths(self, differences: Matrix, width: int) -> Matrix:
        """Of [rows, `width`, columns], along the last axis."""
        terms = self.raised(differences) if self.weights is None else self.raised(differences) * self.weights
        operator = "ReduceMax" if self.power == np.inf else "ReduceSum"
        return self.root(terms.op(operator, terms.writer.constant([2], INT64), width=width, keepdims=0))

    def raised(self, x: Matrix) -> Matrix:
        if self.power == 2:
            return x * x
        if self.power == np.inf:
            return abs(x)
        return reduce(mul, [abs(x)] * int(self.power)) if self.multiplies else abs(x) ** self.power

    def root(self, x: Matrix) -> Matrix:
        if self.power in (1, np.inf):
            return x
        return x.op("Sqrt") if self.power == 2 else x ** (1 / self.power)


def metric_of(step: Any) -> Metric | None:
    """None if it is no Minkowski distance."""
    name, options = step.effective_metric_, step.effective_metric_params_
    if name != "minkowski":
        return Metric(_POWERS[name]) if isinstance(name, str) and name in _POWERS else None
    if options.get("w") is None:
        return Metric(float(options["p"]))
    return Metric(float(options["p"]), np.asarray(options["w"], np.float64)) if options["p"] < np.inf else None
