"""Sizes as polynomials over atoms, in one canonical order, so that equal sizes compare equal."""

from __future__ import annotations

import hashlib
import keyword
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import groupby
from types import ModuleType
from typing import Any, SupportsIndex, TypeAlias

# These bound the time and the depth of every operation on a formula.
MAX_WEIGHT = 200
MAX_COEFFICIENT = 1 << 80
_DEEPEST_LET = 100

_abbreviates = ContextVar("abbreviates", default=False)


class TooComplexError(ArithmeticError):
    """A formula has grown past what is worth keeping."""


class Atom(str):
    """A symbol, or an operation that polynomials cannot express. It is its own text, which orders and hashes it.

    `op` is "symbol", "//", "%", "or", "min", "max", "broadcast" or "let". Only a symbol has a `name`.
    A "let" abbreviates its one argument, and weighs no more than a symbol. `depth` counts the nested ones.
    """

    op: str
    args: tuple[Size, ...]
    name: str
    symbols: frozenset[str]
    weight: int
    depth: int

    @staticmethod
    def of(op: str, *args: Size) -> Dim:
        if op != "let" and 2 + sum(map(_weight_of, args)) > MAX_WEIGHT and _abbreviates.get():
            args = tuple(map(let, args))
        if op == "let":
            atom = Atom(f"let_{hashlib.blake2b(ascii(_text(args[0])).encode(), digest_size=8).hexdigest()}")
        elif op == "or":
            atom = Atom(f"({_text(args[0])} or {_text(args[1])})")
        elif op in ("//", "%"):
            atom = Atom(f"{_operand(args[0], left=True)}{op}{_operand(args[1], left=False)}")
        else:
            atom = Atom(f"{op}({', '.join(map(_text, args))})")
        atom.op, atom.args, atom.name, atom.symbols = op, args, "", symbols_of(*args)
        atom.weight = 1 if op == "let" else 2 + sum(map(_weight_of, args))
        atom.depth = max(map(let_depth, args)) + (1 if op == "let" else 0)
        if atom.depth > _DEEPEST_LET:
            raise TooComplexError("the formula is nested too deeply")
        return Dim((((atom,), 1),))


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


class Dim:
    """A size that depends on symbols, such as `2*N + 1`. Each symbol stands for an integer that is 0 or more.

    `Dim("N")` is a symbol, and `+ - * // %` build formulas. A result that is known is a plain `int`.
    `==` tells whether two formulas are the same, not whether they can have the same value.
    """

    __slots__ = ("_hash", "symbols", "terms", "weight")
    _hash: int
    symbols: frozenset[str]
    terms: Terms
    weight: int

    def __init__(self, name: str | Terms) -> None:
        terms = (((_symbol_atom(name),), 1),) if isinstance(name, str) else name
        atoms = [atom for monomial, _ in terms for atom in monomial]
        weight = sum(atom.weight for atom in atoms)
        if weight > MAX_WEIGHT or any(abs(coefficient) > MAX_COEFFICIENT for _, coefficient in terms):
            raise TooComplexError("the formula is too long")
        symbols = frozenset().union(*(atom.symbols for atom in atoms))
        for slot, value in zip(self.__slots__, (hash(terms), symbols, terms, weight), strict=True):
            object.__setattr__(self, slot, value)

    @property
    def atom(self) -> Atom | None:
        """The atom that this formula is, if it is no more than that."""
        monomial, coefficient = self.terms[0]
        return monomial[0] if len(self.terms) == len(monomial) == coefficient == 1 else None

    @property
    def name(self) -> str | None:
        """The symbol that this formula is, if it is no more than that."""
        return (atom.name or None) if (atom := self.atom) else None

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Dim cannot be changed")

    def __reduce__(self) -> tuple[Any, ...]:
        return Dim, (self.terms,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Dim) and self.terms == other.terms)

    def __repr__(self) -> str:
        return self.name or _text(self)

    def __neg__(self) -> Size:
        return multiply(self, -1)

    def __add__(self, other: SizeLike) -> Size:
        return _apply(add, self, other)

    def __sub__(self, other: SizeLike) -> Size:
        return _apply(subtract, self, other)

    def __rsub__(self, other: SizeLike) -> Size:
        return _apply(subtract, other, self)

    def __mul__(self, other: SizeLike) -> Size:
        return _apply(multiply, self, other)

    def __floordiv__(self, other: SizeLike) -> Size:
        return _apply(_algebra().floor_divide, self, other)

    def __rfloordiv__(self, other: SizeLike) -> Size:
        return _apply(_algebra().floor_divide, other, self)

    def __mod__(self, other: SizeLike) -> Size:
        return _apply(_algebra().modulo, self, other)

    def __rmod__(self, other: SizeLike) -> Size:
        return _apply(_algebra().modulo, other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Dim
SizeLike: TypeAlias = Dim | SupportsIndex


def symbol(name: str) -> Dim:
    return Dim(name)


def symbols_of(*sizes: Size) -> frozenset[str]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Dim)))


def let(size: Size) -> Size:
    """The same size as one opaque factor. Equal formulas get the same one, and a common integer stays outside."""
    if isinstance(size, int) or size.weight == 1:
        return size
    factor = math.gcd(*(coefficient for _, coefficient in size.terms))
    return multiply(Atom.of("let", from_terms((atoms, c // factor) for atoms, c in size.terms)), factor)


def let_depth(size: Size) -> int:
    return max((atom.depth for atoms, _ in terms_of(size) for atom in atoms), default=0)


@contextmanager
def abbreviating() -> Iterator[None]:
    """Within it, arithmetic whose result would be too long abbreviates its operands, and raises no error."""
    token = _abbreviates.set(True)
    try:
        yield
    finally:
        _abbreviates.reset(token)


def _weight_of(size: Size) -> int:
    return size.weight if isinstance(size, Dim) else 1


def as_size(value: SizeLike) -> Size:
    """NumPy's integers become Python's, which do not overflow."""
    return value if isinstance(value, Dim) else operator.index(value)


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Dim) else (((), size),) if size else ()


def constant_of(size: Size) -> int:
    return next((coefficient for monomial, coefficient in terms_of(size)[-1:] if not monomial), 0)


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """The sum of `terms`. Their order, by degree and then by text, is one that long division can use."""
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = sorted((term for term in sums.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
    return Dim(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


@lru_cache(maxsize=1 << 12)
def add(a: Size, b: Size) -> Size:
    return a if b == 0 else b if a == 0 else from_terms((*terms_of(a), *terms_of(b)))


@lru_cache(maxsize=1 << 12)
def subtract(a: Size, b: Size) -> Size:
    return a if b == 0 else from_terms((*terms_of(a), *((monomial, -c) for monomial, c in terms_of(b))))


@lru_cache(maxsize=1 << 12)
def multiply(a: Size, b: Size) -> Size:
    if a == 1 or b == 1:
        return a if b == 1 else b
    return from_terms((tuple(sorted(m + n)), c * d) for m, c in terms_of(a) for n, d in terms_of(b))


def _apply(function: Callable[[Size, Size], Size], a: SizeLike, b: SizeLike) -> Size:
    try:
        a, b = as_size(a), as_size(b)
    except TypeError:
        return NotImplemented
    try:
        return function(a, b)
    except TooComplexError:
        if not _abbreviates.get():
            raise
    return function(let(a), let(b))


@cache
def _algebra() -> ModuleType:
    # Division simplifies with the help of bounds, which are themselves computed on Dims.
    from onnxloom.dims import algebra

    return algebra


def _symbol_atom(name: str) -> Atom:
    if not name:
        raise ValueError("a symbol needs a name")
    atom = Atom(name if name.isascii() and name.isidentifier() and not keyword.iskeyword(name) else repr(name))
    atom.op, atom.args, atom.name, atom.symbols, atom.weight = "symbol", (), name, frozenset([name]), 1
    atom.depth = 0
    return atom


def _text(size: Size) -> str:
    """Python's syntax. A symbol whose name is no identifier stands in quotes."""
    if isinstance(size, int):
        return str(size)
    text = ""
    for monomial, coefficient in sorted(size.terms, key=lambda term: term[1] < 0):
        alone = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and bool(text)))
        factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        for atom, repeats in groupby(monomial):
            power = len(list(repeats))
            factor = f"({atom})" if atom.op in ("//", "%") and not alone else str(atom)
            factors.append(factor if power == 1 else f"{factor}**{power}")
        sign = (" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)
        text += sign + "*".join(factors)
    return text


def _operand(size: Size, *, left: bool) -> str:
    if isinstance(size, int):
        return str(size) if size >= 0 else f"({size})"
    tight = size.atom is not None and size.atom.op not in ("//", "%")
    product = len(size.terms) == 1 and size.terms[0][1] > 0 and size.atom is None
    return _text(size) if tight or (left and product) else f"({_text(size)})"
