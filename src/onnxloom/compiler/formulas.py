"""The compiler's expressions: one element of a tensor as a formula of its position."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnxloom.dims import Size, substitute
from onnxloom.dims.dim import Atom, terms_of
from onnxloom.graph.element_types import HALVES
from onnxloom.values import DType, Tensor

BOOL, INT64, FLOAT32 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32)
Shape: TypeAlias = tuple[Size, ...]
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# Second operands that change no bit. Adding zero would make -0.0 plain.
_NEUTRAL = {"sub": 0, "mul": 1, "div": 1}
# An image of this side is still some pixels wide in the last layers of a network.
TYPICAL_SYMBOL, _LEAST_QUOTIENT = 224, 7
# The symbols for the columns of a triangle that a strip of its rows leaves out, and for the whole blocks among them.
SKIPPED, SKIPPED_BLOCKS = "#skipped", "#skipped_blocks"
NONE_SKIPPED: Mapping[str, Size] = {SKIPPED: 0, SKIPPED_BLOCKS: 0}
# A strip ends with a block, which is whole rounds of any vectorized sum. So its height changes no bit of an answer.
COLUMN_BLOCK = 64
# The `detail` of a "mul" that is the term of a matrix product whose operands may be rounded to int16.
MAY_ROUND = "may round"


class UnsupportedError(Exception):
    """The node has no native form. The text completes "The node runs on NumPy because ..."."""


@dataclass(eq=False, slots=True)
class Axis:
    """A loop's variable, which runs from 0 to `size`."""

    size: Size


@dataclass(eq=False, slots=True)
class Buffer:
    """A tensor that may get memory. A `dense` one gets it, in C order; the scheduler lays out the others.

    One that `is_variable` changes from turn to turn of a loop. `array` is the value of a constant, which is stored as
    `pack` makes it. One that `hosts` never changes once it is filled, and its order suits what is copied into it. Its
    readers may ask for an `innermost` axis.

    With a `diagonal`, its last two axes are a triangle: the columns more than that past a row's number add nothing to
    any reduction that reads them, so they need not be computed.
    """

    dtype: DType
    shape: Shape
    dense: bool = False
    is_variable: bool = False
    array: Tensor | None = None
    strides: Shape | None = None
    pack: Callable[[Tensor], Tensor] | None = None
    hosts: bool = False
    innermost: int | None = None
    diagonal: Size | None = None

    @property
    def nbytes(self) -> Size:
        return product(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False, slots=True)
class Index:
    """A position: `offset` plus multiples of axes and of integers that come from data."""

    terms: Mapping[Axis | Expr, Size] = field(default_factory=dict)
    offset: Size = 0

    @staticmethod
    def of(term: Axis | Expr) -> Index:
        return Index() if isinstance(term, Axis) and term.size == 1 else Index({term: 1})

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + other)
        if not self.terms and self.offset == 0:
            return other
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            terms[term] = terms.get(term, 0) + factor
        return Index({term: factor for term, factor in terms.items() if factor != 0}, self.offset + other.offset)

    def __mul__(self, scale: Size) -> Index:
        if type(scale) is int and scale in (0, 1):
            return self if scale == 1 else Index()
        return Index({term: factor * scale for term, factor in self.terms.items()}, self.offset * scale)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.terms, self.offset) == (other.terms, other.offset)

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.offset))

    @property
    def axes(self) -> list[Axis]:
        return [term for term in self.terms if isinstance(term, Axis)]

    def spans(self, size: Size) -> bool:
        """Whether this is a lone axis of that size."""
        if len(self.terms) != 1 or self.offset != 0:
            return False
        ((term, factor),) = self.terms.items()
        return isinstance(term, Axis) and factor == 1 and term.size == size

    @property
    def is_affine(self) -> bool:
        return all(isinstance(term, Axis) for term in self.terms)


Position: TypeAlias = Sequence[Index]


class Read(NamedTuple):
    """An element of a buffer: an index for each axis or, if `flat`, one into its dense memory."""

    buffer: Buffer
    indices: tuple[Index, ...]
    flat: bool = False


class Reduction(NamedTuple):
    """`kind` names the operation that joins two elements."""

    kind: str
    axes: tuple[Axis, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Expr:
    """`detail` is the Read of a "read", the Index of an "index", the Reduction of a "reduce", the bytes of a
    "literal", or the size that a "checked" index must fit. A "word" is the int32 that starts at a read of a dense
    buffer. An "only_if" is a whole term of a reduction, which counts if its first argument holds. A "narrow" casts an
    integer that fits.

    Two more stand only for a whole term. A "block_sum" adds up its first argument, an int32, over the last reduced
    axes, along which the other two do not change; that sum plus the second, times the third, is then one term. A
    "with_fallback" is its first argument, except in the rows for which the second holds. There it is the third,
    for all the row's results or for those that a fourth picks.

    A "sum_within" is its first argument, a sum over one axis. Where that is NaN, it is summed again from the position
    that the second gives to that of the third. So attention's hidden keys cost no test while all values are finite.

    The other operations are those of `loops.operations`.
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...] = ()
    detail: Any = None

    def apply(self, op: str, *others: Term) -> Expr:
        args = (self, *map(self.like, others))
        if any(arg.dtype != self.dtype for arg in args):
            raise UnsupportedError("its inputs differ in type")
        _check_not_half(self.dtype)
        if op in ("add", "sub") and self.dtype != BOOL and all(arg.op == "literal" for arg in args):
            first, second = (np.frombuffer(arg.detail, self.dtype) for arg in args)
            with np.errstate(all="ignore"):
                return Expr("literal", self.dtype, detail=(first + second if op == "add" else first - second).tobytes())
        if op in _NEUTRAL and args[1].op == "literal" and args[1].detail == literal(_NEUTRAL[op], self.dtype).detail:
            return self
        return Expr(op, BOOL if op in _COMPARISONS else self.dtype, args)

    def like(self, term: Term) -> Expr:
        return term if isinstance(term, Expr) else literal(term, self.dtype)

    def cast(self, dtype: DType) -> Expr:
        if dtype == self.dtype:
            return self
        if self.dtype in HALVES:
            return Expr(f"from_{self.dtype.name}", FLOAT32, (self,)).cast(dtype)
        if self.op == "literal" and self.dtype.kind in "iu" and dtype not in HALVES:
            return Expr("literal", dtype, detail=np.frombuffer(self.detail, self.dtype).astype(dtype).tobytes())
        if dtype in HALVES and self.dtype == np.float64:
            raise UnsupportedError("it rounds float64 to 16 bits")
        return (
            Expr(f"to_{dtype.name}", dtype, (self.cast(FLOAT32),)) if dtype in HALVES else Expr("cast", dtype, (self,))
        )

    def select(self, if_true: Term, if_false: Term) -> Expr:
        typed = if_true if isinstance(if_true, Expr) else if_false
        assert isinstance(typed, Expr)
        first, second = typed.like(if_true), typed.like(if_false)
        if self.dtype != BOOL or first.dtype != second.dtype:
            raise UnsupportedError("its inputs differ in type")
        return Expr("select", typed.dtype, (self, first, second))

    @property
    def number(self) -> Any:
        """The value of a literal, else None."""
        return np.frombuffer(self.detail, self.dtype)[0].item() if self.op == "literal" else None

    def __add__(self, other: Term) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Term) -> Expr:
        return self.apply("sub", other)

    def __rsub__(self, other: Term) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Term) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Term) -> Expr:
        return self.apply("div", other)

    def __rtruediv__(self, other: Term) -> Expr:
        return self.like(other) / self

    def __lt__(self, other: Term) -> Expr:
        return self.apply("lt", other)

    def __gt__(self, other: Term) -> Expr:
        return self.apply("gt", other)

    def __neg__(self) -> Expr:
        return self.apply("neg")

    __radd__, __rmul__ = __add__, __mul__


Term: TypeAlias = Expr | float


def _check_not_half(dtype: DType) -> None:
    """Those are stored, moved and converted, but never computed with."""
    if dtype in HALVES:
        raise UnsupportedError(f"it computes in {dtype.name}")


def literal(number: Any, dtype: DType) -> Expr:
    return Expr("literal", dtype, detail=np.array(number).astype(dtype).tobytes())


def read(buffer: Buffer, indices: Iterable[Index] = (), *, flat: bool = False) -> Expr:
    return Expr("read", buffer.dtype, detail=Read(buffer, tuple(indices), flat))


def index_value(index: Index | Size) -> Expr:
    index = index if isinstance(index, Index) else Index(offset=index)
    constant = not index.terms and isinstance(index.offset, int)
    return literal(index.offset, INT64) if constant else Expr("index", INT64, detail=index)


def quotient(index: Index, divisor: int) -> Index:
    """Of an index that is not negative. It is affine if one axis is all that the divisor leaves over."""
    whole = {term: factor // divisor for term, factor in index.terms.items() if factor % divisor == 0}
    rest = Index({term: factor for term, factor in index.terms.items() if term not in whole}, index.offset)
    if not rest.terms and isinstance(rest.offset, int):
        return Index(whole, rest.offset // divisor)
    return Index(whole) if rest.spans(divisor) else Index.of(index_value(index).apply("div", divisor))


def as_quotient(term: Axis | Expr) -> tuple[Index, int] | None:
    """The arguments of `quotient`, if that made the term."""
    is_quotient = isinstance(term, Expr) and term.op == "div" and term.args[0].op == "index" and term.args[1].number
    return (term.args[0].detail, term.args[1].number) if is_quotient and isinstance(term, Expr) else None


def reduced(kind: str, sizes: Iterable[Size], element: Callable[[Position], Expr]) -> Expr:
    """`element` joined over all positions within `sizes`."""
    axes = [Axis(size) for size in sizes]
    body = element([Index.of(axis) for axis in axes])
    looped = tuple(axis for axis in axes if axis.size != 1)
    _check_not_half(body.dtype)
    if any(axis.size == 0 for axis in axes):
        return literal(neutral(kind, body.dtype), body.dtype)
    return Expr("reduce", body.dtype, (body,), Reduction(kind, looped)) if looped else body


def is_within(position: Expr, first: Expr, last: Expr) -> Expr:
    return position.apply("ge", first).apply("and", position.apply("le", last))


def neutral(kind: str, dtype: DType) -> float:
    """The value that a reduction starts from."""
    if kind in ("add", "mul"):
        return float(kind == "mul")
    if dtype.kind == "f":
        return math.inf if kind == "min" else -math.inf
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if kind == "min" else low


def indices_of(expr: Expr) -> tuple[Index, ...]:
    return expr.detail.indices if expr.op == "read" else (expr.detail,) if expr.op == "index" else ()


def parts_of(*roots: Expr, into_reductions: bool = True) -> Iterator[Expr]:
    """Every expression within `roots`, those inside indices too, once each."""
    seen, pending = set(roots), list(roots)
    while pending:
        yield (expr := pending.pop())
        if expr.op == "reduce" and not into_reductions:
            continue
        inner = (term for index in indices_of(expr) for term in index.terms if isinstance(term, Expr))
        fresh = [part for part in dict.fromkeys((*expr.args, *inner)) if part not in seen]
        seen.update(fresh)
        pending += fresh


class Substitution:
    """Puts positions in for axes. Parts that an expression shares stay shared."""

    def __init__(self, positions: Mapping[Axis, Index]) -> None:
        self._positions = positions
        self._done: dict[Expr, Expr] = {}

    def expr(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self.rebuilt(expr)
        return self._done[expr]

    def rebuilt(self, expr: Expr) -> Expr:
        if expr.op == "read":
            return Expr("read", expr.dtype, detail=self.element(expr.detail))
        if expr.op == "index":
            return index_value(self.index(expr.detail))
        return Expr(expr.op, expr.dtype, tuple(map(self.expr, expr.args)), expr.detail) if expr.args else expr

    def element(self, place: Read) -> Read:
        return Read(place.buffer, tuple(map(self.index, place.indices)), place.flat)

    def index(self, index: Index) -> Index:
        result = Index(offset=index.offset)
        for term, factor in index.terms.items():
            if isinstance(term, Axis):
                moved = self._positions.get(term) or Index.of(term)
            elif repeated := as_quotient(term):
                moved = quotient(self.index(repeated[0]), repeated[1])
            else:
                moved = Index.of(self.expr(term))
            result += moved * factor
        return result


class Replacing(Substitution):
    """Puts one expression in for another."""

    def __init__(self, old: Expr, new: Expr) -> None:
        super().__init__({})
        self._old, self._new = old, new

    def rebuilt(self, expr: Expr) -> Expr:
        return self._new if expr is self._old else super().rebuilt(expr)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def dense_strides(shape: Sequence[Size]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_index(indices: Position, strides: Sequence[Size]) -> Index:
    return sum((index * stride for index, stride in zip(indices, strides, strict=True)), Index())


@lru_cache(maxsize=4096)
def typical(size: Size, ones: Collection[str] = ()) -> int:
    """A guess at a size, for weighing one way to run against another. The symbols `ones` are taken to be 1."""
    try:
        if ones:
            size = substitute(size, dict.fromkeys(ones, 1))
        return size if isinstance(size, int) else abs(_guess(size)) or 1
    except (ValueError, ArithmeticError):
        return TYPICAL_SYMBOL


def _guess(size: Size) -> int:
    return sum(factor * math.prod(map(_guess_of_atom, atoms)) for atoms, factor in terms_of(size))


@lru_cache(maxsize=4096)
def _guess_of_atom(atom: Atom) -> int:
    if atom.name:
        return 0 if atom.name in NONE_SKIPPED else TYPICAL_SYMBOL
    first, *others = map(_guess, atom.args)
    if atom.op == "let":
        return first
    if atom.op == "//":
        # A network that strides further than an image's does is given longer inputs.
        return max(first // others[0], _LEAST_QUOTIENT)
    return first % others[0] if atom.op == "%" else (min if atom.op == "min" else max)(first, *others)
