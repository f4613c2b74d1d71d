"""Conditions on sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from onnxloom.dims.algebra import broadcast_parts, is_never_one, substitute
from onnxloom.dims.bounds import Ranges, bounds_of, is_nonnegative
from onnxloom.dims.dim import Dim, Size, TooComplexError, constant_of, symbols_of, terms_of
from onnxloom.errors import printable

Kind: TypeAlias = Literal["equal", "one_of", "broadcast", "divisible", "at_most"]


@dataclass(frozen=True, slots=True)
class ShapeConstraint:
    """A condition on `sizes`, and the node that imposes it. Two that say the same thing are equal.

    | `kind`    | Holds when                                    |
    | equal     | the two sizes are equal                       |
    | one_of    | the first size is one of the others           |
    | broadcast | the two sizes are equal, or one of them is 1  |
    | divisible | the first size is a multiple of the second    |
    | at_most   | the first size is no larger than the second   |

    `node` is the node's name, or its first output's if it has none. `origin` describes it for a message.
    """

    kind: Kind
    sizes: tuple[Size, ...]
    node: str = field(default="", compare=False)
    operator: str = field(default="", compare=False)
    origin: str = field(default="", compare=False)

    @property
    def symbols(self) -> frozenset[str]:
        return symbols_of(*self.sizes)

    @property
    def condition(self) -> str:
        """Such as "N in {1, 5}"."""
        first, second, *_ = texts = [printable(str(size)) for size in self.sizes]
        if self.kind == "one_of":
            return f"{first} in {{{', '.join(texts[1:])}}}"
        if self.kind == "at_most":
            return f"{second} >= {first}" if isinstance(self.sizes[0], int) else f"{first} <= {second}"
        verb = {"equal": "=", "broadcast": "broadcasts with", "divisible": "is a multiple of"}[self.kind]
        return f"{first} {verb} {second}"

    def __repr__(self) -> str:
        return f"{self.condition} ({self.origin})" if self.origin else self.condition

    def holds(self, sizes: Mapping[str, Size] | None = None, ranges: Ranges | None = None) -> bool | None:
        """Whether the condition is met when symbols have these `sizes`; None if that leaves it open."""
        try:
            return _decide(self.kind, [substitute(size, sizes or {}, ranges) for size in self.sizes], ranges)
        except (ValueError, ZeroDivisionError, TooComplexError):
            return None


def simplified(constraint: ShapeConstraint) -> ShapeConstraint:
    """The plainest way to say the same, so that repeats are recognised."""
    kind, sizes = constraint.kind, constraint.sizes
    if kind in ("equal", "broadcast"):
        sizes = _reduced(*sizes) if kind == "equal" else sizes
        a, b = sizes = tuple(sorted(sizes, key=lambda size: (isinstance(size, int), len(str(size)), str(size))))
        limit = _limit_on(a, b)
        if kind == "equal" and (divisor := _rounds_down(a, b)):
            kind, sizes = "divisible", (a, divisor)
        elif limit is not None and (kind == "equal" or limit > 1):
            kind, sizes = "at_most", (a, limit)
        elif kind == "broadcast" and isinstance(b, int) and b != 1:
            kind, sizes = ("equal", sizes) if is_never_one(a) else ("one_of", (a, *sorted((1, b))))
        elif kind == "broadcast" and is_never_one(a) and is_never_one(b):
            kind = "equal"
    elif kind == "at_most" and isinstance(sizes[0], int) and isinstance(sizes[1], Dim):
        low, rest = sizes[0] - constant_of(sizes[1]), sizes[1] - constant_of(sizes[1])
        step = _content(rest)
        sizes = (-(-low // step), rest // step) if terms_of(rest)[0][1] > 0 else (-rest // step, -low // step)
        if isinstance(sizes[1], Dim) and (atom := sizes[1].atom) and atom.op == "//" and isinstance(atom.args[1], int):
            return simplified(replace(constraint, sizes=(sizes[0] * atom.args[1], atom.args[0])))
    elif kind == "divisible":
        sizes = _reduced(*sizes)
    return replace(constraint, kind=kind, sizes=sizes)


def _content(*sizes: Size) -> int:
    return math.gcd(*(coefficient for size in sizes for _, coefficient in terms_of(size))) or 1


def _reduced(*sizes: Size) -> tuple[Size, ...]:
    return tuple(size // _content(*sizes) for size in sizes)


def _rounds_down(size: Size, rounded: Size) -> int | None:
    """The constant d, if `rounded` is `d*(size//d)`: an image that was pooled and enlarged again."""
    divisor = _content(rounded)
    return divisor if divisor > 1 and rounded == size // divisor * divisor else None


def _limit_on(size: Size, clipped: Size) -> int | None:
    """The constant c, if `clipped` is `min(size, c)`: the length of a slice of a fixed table."""
    atom = clipped.atom if isinstance(clipped, Dim) else None
    if atom and atom.op == "min" and atom.args[0] == size and isinstance(atom.args[1], int):
        return atom.args[1]
    return None


def _decide(kind: Kind, sizes: list[Size], ranges: Ranges | None) -> bool | None:
    a, b = sizes[:2]
    if kind == "at_most":
        return True if is_nonnegative(b - a, ranges) else False if is_nonnegative(a - b - 1, ranges) else None
    if kind == "divisible":
        return _equal(a if b == 0 else a % b, 0, ranges)
    if kind == "broadcast":
        parts = sorted((set(broadcast_parts(a)), set(broadcast_parts(b))), key=len)
        if parts[0] <= parts[1]:
            return True
    pairs = [(a, b), (a, 1), (b, 1)] if kind == "broadcast" else [(a, other) for other in sizes[1:]]
    verdicts = {_equal(left, right, ranges) for left, right in pairs}
    return True if True in verdicts else None if None in verdicts else False


def _equal(a: Size, b: Size, ranges: Ranges | None) -> bool | None:
    difference = a - b
    low, high = bounds_of(difference, ranges)
    return True if low == high == 0 else False if is_never_one(difference + 1, ranges) else None
