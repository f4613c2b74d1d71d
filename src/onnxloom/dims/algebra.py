"""Division, extremes, broadcasting and substitution, each simplified as far as is always right."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce

from onnxloom.dims.bounds import Ranges, bounds_of, is_nonnegative
from onnxloom.dims.dim import (
    MAX_WEIGHT,
    Atom,
    Dim,
    Monomial,
    Size,
    TooComplexError,
    as_size,
    constant_of,
    from_terms,
    let,
    terms_of,
)


def exact_quotient(a: Size, b: Size) -> Size | None:
    """The polynomial q with `a == q * b`, if there is one."""
    if b == 0:
        return None
    if isinstance(a, int):
        return 0 if a == 0 else a // b if isinstance(b, int) and a % b == 0 else None
    leading, scale = terms_of(b)[0]
    quotient: list[tuple[Monomial, int]] = []
    for _ in range(MAX_WEIGHT):
        if a == 0:
            return from_terms(quotient)
        monomial, coefficient = terms_of(a)[0]
        rest = tuple((Counter(monomial) - Counter(leading)).elements())
        if coefficient % scale or len(rest) + len(leading) != len(monomial):
            return None
        quotient.append((rest, coefficient // scale))
        a -= from_terms(quotient[-1:]) * b
    return None


@lru_cache(maxsize=1 << 12)
def floor_divide(a: Size, b: Size) -> Size:
    if isinstance(b, Dim):
        if (quotient := exact_quotient(a, b)) is not None:
            return quotient
        a, b = _without_common_factor(a, b)
        return a // b if isinstance(b, int) else Atom.of("//", a, b)
    if isinstance(a, int) or b == 0:
        return constant_of(a) // b
    if b < 0:
        return -a // -b
    whole = from_terms((monomial, coefficient // b) for monomial, coefficient in a.terms)
    return whole + _proper_quotient(a - whole * b, b)


def _proper_quotient(a: Size, b: int) -> Size:
    """Every coefficient of `a` lies between 0 and `b`."""
    low, high = bounds_of(a)
    if isinstance(a, int) or 0 <= low <= high < b:
        return 0
    if (common := math.gcd(b, *(coefficient for monomial, coefficient in a.terms if monomial))) > 1:
        return from_terms((monomial, coefficient // common) for monomial, coefficient in a.terms) // (b // common)
    for monomial, coefficient in a.terms:
        if coefficient == len(monomial) == 1 and monomial[0].op == "//":
            inner, divisor = monomial[0].args
            if isinstance(divisor, int):
                return (inner + (a - from_terms([(monomial, 1)])) * divisor) // (divisor * b)
    return Atom.of("//", a, b)


def _without_common_factor(a: Size, b: Size) -> tuple[Size, Size]:
    terms = (*terms_of(a), *terms_of(b))
    atoms = reduce(operator.and_, (Counter(monomial) for monomial, _ in terms))
    factor = from_terms([(tuple(atoms.elements()), math.gcd(*(coefficient for _, coefficient in terms)))])
    return exact_quotient(a, factor) or a, exact_quotient(b, factor) or b


def modulo(a: Size, b: Size) -> Size:
    if isinstance(b, Dim):
        return 0 if exact_quotient(a, b) is not None else Atom.of("%", a, b)
    if isinstance(a, int) or b == 0:
        return constant_of(a) % b
    if b < 0:
        return -(-a % -b)
    rest = from_terms((monomial, coefficient % b) for monomial, coefficient in a.terms)
    low, high = bounds_of(rest)
    if isinstance(rest, int) or 0 <= low <= high < b:
        return rest
    if rest.atom and rest.atom.op == "%" and isinstance(inner := rest.atom.args[1], int) and inner % b == 0:
        return rest.atom.args[0] % b
    return Atom.of("%", rest, b)


def minimum(*sizes: Size, ranges: Ranges | None = None) -> Size:
    return _extreme("min", sizes, ranges)


def maximum(*sizes: Size, ranges: Ranges | None = None) -> Size:
    return _extreme("max", sizes, ranges)


def _extreme(op: str, sizes: Iterable[Size], ranges: Ranges | None) -> Size:
    sign = 1 if op == "max" else -1
    sizes = [as_size(size) for size in sizes]
    if all(isinstance(size, int) for size in sizes):
        return sign * max(sign * constant_of(size) for size in sizes)
    kept: list[Size] = []
    for size in _in_order(part for given in sizes for part in _spread(op, given)):
        if not any(is_nonnegative(sign * (other - size), ranges) for other in kept):
            kept = [*(other for other in kept if not is_nonnegative(sign * (size - other), ranges)), size]
    return kept[0] if len(kept) == 1 else Atom.of(op, *kept)


def _spread(op: str, size: Size) -> list[Size]:
    """The sizes whose extreme is `size`: `max(N, 2) - 1` is the larger of `N - 1` and 1."""
    extremes = [(m, c) for m, c in terms_of(size) if len(m) == 1 and m[0].op in ("min", "max")]
    if len(extremes) != 1:
        return [size]
    ((atom,), coefficient), rest = extremes[0], size - from_terms(extremes)
    return [rest + coefficient * arg for arg in atom.args] if (atom.op == op) == (coefficient > 0) else [size]


def _in_order(sizes: Iterable[Size]) -> list[Size]:
    return sorted(set(sizes), key=lambda size: (isinstance(size, int), str(size)))


def broadcast(*sizes: Size, ranges: Ranges | None = None) -> Size:
    """The size that `sizes` broadcast to, provided that they do. Raises ValueError if two known ones cannot."""
    distinct = {as_size(size) for size in sizes} - {1}
    if len(distinct) < 2:
        return distinct.pop() if distinct else 1
    known = sorted(size for size in distinct if isinstance(size, int))
    if len(known) > 1:
        raise ValueError(f"the sizes {known[0]} and {known[1]} cannot be broadcast")
    if known:
        return known[0]
    parts = _in_order(part for size in distinct for part in broadcast_parts(size))
    for part in parts:
        if is_never_one(part, ranges) or all(_is_one_whenever(other, part) for other in parts):
            return part
    return Atom.of("broadcast", *parts)


def broadcast_parts(size: Size) -> tuple[Size, ...]:
    return size.atom.args if isinstance(size, Dim) and size.atom and size.atom.op == "broadcast" else (size,)


def is_never_one(size: Size, ranges: Ranges | None = None) -> bool:
    low, high = bounds_of(size, ranges)
    step = math.gcd(*(coefficient for monomial, coefficient in terms_of(size) if monomial))
    return not low <= 1 <= high or (step > 1 and constant_of(size) % step != 1)


def _is_one_whenever(size: Size, other: Size) -> bool:
    try:
        return isinstance(other, Dim) and other.name is not None and substitute(size, {other.name: 1}) == 1
    except (ValueError, ZeroDivisionError):
        return False


def nonzero_or(size: Size, other: Size, ranges: Ranges | None = None) -> Size:
    """Python's `size or other`: Reshape copies the old size where the new one is 0."""
    if isinstance(size, int):
        return size or other
    if other == 0 or is_nonnegative(size - 1, ranges) or exact_quotient(other, size) is not None:
        return size
    return Atom.of("or", size, other)


_REBUILD: dict[str, Callable[..., Size]] = {
    "//": lambda a, b, ranges: a // b,
    "%": lambda a, b, ranges: a % b,
    "or": nonzero_or,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "let": lambda a, ranges: let(a),
}


def substitute(size: Size, mapping: Mapping[str, Size], ranges: Ranges | None = None) -> Size:
    """`size` with symbols replaced, and simplified with the `ranges` of those that remain.

    Raises ValueError or ZeroDivisionError where the formula has no value.
    """
    return _substituted(size, mapping, ranges, {})


def _substituted(size: Size, mapping: Mapping[str, Size], ranges: Ranges | None, done: dict[Atom, Size]) -> Size:
    """`done` spares a formula of nested abbreviations the work of writing them all out."""
    if isinstance(size, int) or not any(name in mapping or (ranges and name in ranges) for name in size.symbols):
        return size
    total: Size = 0
    for monomial, coefficient in size.terms:
        term: Size = coefficient
        for atom in monomial:
            if atom.name:
                done[atom] = as_size(mapping[atom.name]) if atom.name in mapping else Dim(atom.name)
            elif atom not in done:
                args = [_substituted(arg, mapping, ranges, done) for arg in atom.args]
                done[atom] = _REBUILD[atom.op](*args, ranges=ranges)
            term *= done[atom]
        total += term
    return total


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    """The value of `size`. Raises KeyError for a symbol with no value, and otherwise as `substitute` does."""
    result = substitute(size, values)
    if isinstance(result, Dim):
        raise KeyError(min(result.symbols))
    return result


def power(base: Size, exponent: Size) -> Size:
    if not isinstance(exponent, int) or not 0 <= exponent <= 16 or abs(constant_of(base)) > 1 << 32:
        raise TooComplexError("the power is too large")
    result: Size = 1
    for _ in range(exponent):
        result *= base
    return result
