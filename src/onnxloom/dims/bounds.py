"""What can be proved about the range of a size."""

from collections.abc import Mapping
from functools import lru_cache
from math import inf
from typing import TypeAlias

from onnxloom.dims.dim import Atom, Size, TooComplexError, add, from_terms, multiply, terms_of

# Both ends belong to it. An end is an int, or infinite.
Interval: TypeAlias = tuple[float, float]
Ranges: TypeAlias = Mapping[str, Interval]

ANY_SIZE: Interval = (0, inf)
_PROOF_DEPTH = 3
_HUGE = 1 << 200


def bounds_of(size: Size, ranges: Ranges | None = None) -> Interval:
    """An interval that holds `size` wherever it is defined, given the ranges of some symbols."""
    if isinstance(size, int):
        return size, size
    low: float = 0
    high: float = 0
    for monomial, coefficient in size.terms:
        term: Interval = (coefficient, coefficient)
        for atom in monomial:
            term = _product(term, _atom_bounds(atom, ranges))
        low, high = low + term[0], high + term[1]
    return low, high


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    low, high = min(corners), max(corners)
    # An int too large for a float could not be added to infinity.
    return (-inf if low < -_HUGE else min(low, _HUGE)), (inf if high > _HUGE else max(high, -_HUGE))


def _atom_bounds(atom: Atom, ranges: Ranges | None) -> Interval:
    if atom.name:
        return ranges.get(atom.name, ANY_SIZE) if ranges else ANY_SIZE
    if atom.op == "let":
        return _let_bounds(atom)
    lows, highs = zip(*(bounds_of(arg, ranges) for arg in atom.args), strict=True)
    if atom.op == "min":
        return min(lows), min(highs)
    if atom.op == "max":
        return max(lows), max(highs)
    if atom.op == "broadcast":
        return max(lows) if max(lows) > 1 else max(min(lows), 0), max(highs)
    if atom.op == "or":
        return lows[0] if lows[0] > 0 else min(lows[0] or 1, lows[1]), max(highs)
    if lows[1] < 0:
        return -inf, inf
    if atom.op == "%":
        return 0, max(highs[1] - 1, 0)
    divisors = (max(lows[1], 1), max(highs[1], 1))
    return min(_floor(lows[0], d) for d in divisors), max(_floor(highs[0], d) for d in divisors)


@lru_cache(maxsize=1 << 12)
def _let_bounds(atom: Atom) -> Interval:
    low, high = bounds_of(atom.args[0])
    return (0 if low < 0 and is_nonnegative(atom.args[0]) else low), high


def _floor(dividend: float, divisor: float) -> float:
    if abs(dividend) == inf:
        return dividend
    return -(dividend < 0) if divisor == inf else dividend // divisor


def is_nonnegative(size: Size, ranges: Ranges | None = None) -> bool:
    """True if `size` is provably 0 or more. False says nothing."""
    if isinstance(size, int):
        return size >= 0
    return _proved(size, tuple((name, ranges[name]) for name in size.symbols if name in ranges) if ranges else ())


@lru_cache(maxsize=1 << 14)
def _proved(size: Size, ranges: tuple[tuple[str, Interval], ...], depth: int = _PROOF_DEPTH) -> bool:
    """Intervals lose the link between N and `min(N, 3)`, so one such atom is replaced by its arguments."""
    low, high = bounds_of(size, dict(ranges))
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    for monomial, coefficient in terms_of(size):
        if len(monomial) != 1 or monomial[0].op not in ("min", "max", "//"):
            continue
        (atom,), rest = monomial, from_terms(term for term in terms_of(size) if term[0] != monomial)
        try:
            if atom.op != "//":
                needed = all if (atom.op == "min") == (coefficient > 0) else any
                return needed(_proved(rest + coefficient * arg, ranges, depth - 1) for arg in atom.args)
            dividend, divisor = atom.args
            if isinstance(divisor, int):
                worst = dividend - (divisor - 1) * (coefficient > 0)
                return _proved(divisor * rest + coefficient * worst + divisor - 1, ranges, depth - 1)
        except TooComplexError:
            break
    return _has_no_negative_term(size, dict(ranges))


def _has_no_negative_term(size: Size, ranges: Ranges) -> bool:
    """Counts each atom from its least value: `N*N - N` with N >= 1 is `n*n + n` with n >= 0."""
    lows = {atom: _atom_bounds(atom, ranges)[0] for monomial, _ in terms_of(size) for atom in monomial}
    if not any(lows.values()) or -inf in lows.values():
        return False
    shifted = {atom: from_terms([((atom,), 1), ((), int(low))]) for atom, low in lows.items()}
    try:
        # Not with the operators, since an abbreviation could hide a negative term.
        total: Size = 0
        for monomial, coefficient in terms_of(size):
            term: Size = coefficient
            for atom in monomial:
                term = multiply(term, shifted[atom])
            total = add(total, term)
    except TooComplexError:
        return False
    return all(coefficient > 0 for _, coefficient in terms_of(total))
