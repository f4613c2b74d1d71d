"""Steps that bend each column by itself: quantiles, splines, bins and powers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

from onnxloom.converting.arithmetic import clip, expm1, interpolated, log1p, piecewise, ranks, unless_gap
from onnxloom.converting.conversion import INVERSES, TRANSFORMERS, Conversion, rule
from onnxloom.converting.estimator import as_matrix, call
from onnxloom.converting.features import Features
from onnxloom.converting.writer import FLOAT64, Matrix, side_by_side, where
from onnxloom.values import Tensor

# scikit-learn keeps a quantile this far from 0 and 1 before it makes it normal.
_BOUND = 1e-7
_LEAST_SHARE = _BOUND - float(np.spacing(1))
# Cubics on so many knots follow the normal distribution to about twelve digits.
_KNOTS = 2047


def _each(x: Matrix, bend: Callable[[Matrix, Any], Matrix], parameters: Any) -> Matrix:
    return side_by_side([bend(x.take([place]), own) for place, own in enumerate(parameters)])


def _smooth(x: Matrix, function: Callable[[Tensor], Tensor], low: float, high: float) -> Matrix:
    knots = np.linspace(low, high, _KNOTS)
    return piecewise(clip(x, low, high), knots[1:-1], knots[:-1], CubicSpline(knots, function(knots)).c).inexact()


def _normal_quantile(share: Matrix) -> Matrix:
    """By way of the root of the tail's logarithm, in which it is nearly a line."""
    tail = clip(where(share > 0.5, 1 - share, share), _LEAST_SHARE, None)
    size = _smooth((tail.op("Log") * -2).op("Sqrt"), lambda root: -special.ndtri(np.exp(-(root**2) / 2)), 1.1, 5.8)
    return where(share.equals(0.5), 0, where(share > 0.5, size, -size))


@rule(TRANSFORMERS, "QuantileTransformer")
def quantiles(conversion: Conversion, step: Any, x: Features) -> Matrix:
    def share(cells: Matrix, knots: Tensor) -> Matrix:
        # From both sides, so that a repeated quantile gets the middle of its run.
        rising = interpolated(cells, knots, step.references_)
        return (rising - interpolated(-cells, -knots[::-1], -step.references_[::-1])) * 0.5

    numbers, (lowest, highest) = x.numbers(), step.quantiles_[[0, -1]]
    shares = _each(numbers, share, step.quantiles_.T).astype(x.dtype)
    if step.output_distribution == "uniform":
        result = where(numbers.equals(lowest), 0, where(numbers.equals(highest), 1, shares))
    else:
        shares = where(numbers - _BOUND < lowest, 0, where(numbers + _BOUND > highest, 1, shares))
        result = _normal_quantile(shares.astype(FLOAT64)).astype(x.dtype)
    return where(numbers.equals(0), 0, result) if x.is_sparse else result


@rule(INVERSES, "QuantileTransformer")
def quantiles_inverse(conversion: Conversion, step: Any, x: Features) -> Matrix:
    shares = x.numbers(FLOAT64)
    if step.output_distribution == "normal":
        shares = _smooth(shares, special.ndtr, -6, 6)
        shares = where(shares < _BOUND, 0, where(shares + _BOUND > 1, 1, shares))
    return _each(shares, lambda cells, knots: interpolated(cells, step.references_, knots), step.quantiles_.T)


@rule(TRANSFORMERS, "SplineTransformer")
def splines(conversion: Conversion, step: Any, x: Features) -> Matrix:
    def basis(cells: Matrix, place: int) -> Matrix:
        spline = step.bsplines_[place]
        knots = np.unique(spline.t[spline.k : len(spline.t) - spline.k])
        low, span = knots[0], knots[-1] - knots[0]
        if step.extrapolation == "periodic" and span:
            cells = cells - ((cells - low) / span).op("Floor") * span
        # The last knot is a piece of its own. The piece before it would miss its zeros, which sparse output leaves out.
        breaks, origins = np.r_[knots, np.nextafter(knots[-1], np.inf)], np.r_[low, knots, knots[-1]]
        if step.extrapolation == "linear" and spline.k <= 1:
            taylor = _lines_of(step, place, origins)
        else:
            taylor = _polynomials_of(step, spline, origins)
        result = piecewise(cells, breaks, origins, taylor)
        return where(cells.op("IsNaN"), 0, result) if getattr(step, "handle_missing", "") == "zeros" else result

    return _each(x.numbers(FLOAT64), basis, range(len(step.bsplines_))).inexact().astype(x.dtype)


def _polynomials_of(step: Any, spline: Any, origins: Tensor) -> Tensor:
    """The coefficients for `piecewise`, whose first and last pieces lie beyond the knots."""
    taylor = np.array([spline(origins, nu=power) / math.factorial(power) for power in range(spline.k, -1, -1)])
    beyond = {"constant": 1, "linear": 2}.get(step.extrapolation, len(taylor))
    taylor[:-beyond, [0, -1]] = 0
    if step.extrapolation == "error":
        taylor[:, [0, -1]] = np.nan
    return taylor if step.include_bias else taylor[:, :, :-1]


def _lines_of(step: Any, place: int, origins: Tensor) -> Tensor:
    """The same, asked of the step: after its first column it extends such splines from knots further inside."""
    count, reach = len(step.bsplines_), origins[-1] - origins[0] or 1.0

    def at(cells: Tensor) -> Tensor:
        rows = np.repeat(cells[:, None], count, axis=1)
        return np.hsplit(as_matrix(call(step, "transform", rows)), count)[place]

    steps = np.r_[-reach, np.diff(origins[1:-1]) / 2, reach, reach]
    values = at(origins)
    return np.array([(at(origins + steps) - values) / steps[:, None], values])


@rule(TRANSFORMERS, "KBinsDiscretizer")
def bins(conversion: Conversion, step: Any, x: Features) -> Matrix:
    numbers = x.numbers(step.dtype)

    def binned(cells: Matrix, edges: Tensor) -> Matrix:
        number = ranks(cells, edges[1:-1])
        encoded = number if step.encode == "ordinal" else number.equals(np.arange(len(edges) - 1))
        return unless_gap(cells, encoded.astype(numbers.dtype))

    return _each(numbers, binned, step.bin_edges_)


@rule(TRANSFORMERS, "PowerTransformer")
def powers(conversion: Conversion, step: Any, x: Features) -> Matrix:
    def raised(logarithm: Matrix, power: float) -> Matrix:
        return logarithm if abs(power) < np.spacing(1) else expm1(logarithm * power) / power

    def bent(cells: Matrix, power: float) -> Matrix:
        if step.method == "box-cox":
            return raised(cells.op("Log"), power)
        logarithm = log1p(abs(cells))
        return where(cells < 0, -raised(logarithm, 2 - power), raised(logarithm, power))

    result = _each(x.numbers(FLOAT64), bent, step.lambdas_.tolist()).astype(x.dtype)
    if not step.standardize:
        return result
    return (result - step._scaler.mean_.astype(x.dtype)) / step._scaler.scale_.astype(x.dtype)


@rule(INVERSES, "PowerTransformer")
def powers_inverse(conversion: Conversion, step: Any, x: Features) -> Matrix:
    def logarithm(cells: Matrix, power: float) -> Matrix:
        return cells if abs(power) < np.spacing(1) else log1p(cells * power) / power

    def unbent(cells: Matrix, power: float) -> Matrix:
        if step.method == "box-cox":
            return logarithm(cells, power).op("Exp")
        return where(cells < 0, -expm1(logarithm(-cells, 2 - power)), expm1(logarithm(cells, power)))

    numbers = x.numbers(FLOAT64)
    numbers = numbers * step._scaler.scale_ + step._scaler.mean_ if step.standardize else numbers
    return _each(numbers, unbent, step.lambdas_.tolist())
