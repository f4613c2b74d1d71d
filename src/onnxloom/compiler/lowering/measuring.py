"""Sizes that come from data, and conditions on data that a kernel checks."""

from functools import reduce
from typing import TypeAlias

from onnxloom.compiler.formulas import INT64, Expr, Index, Shape, UnsupportedError, index_value, literal, product
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Integers, Measure, expect, expect_kind, sizes_in
from onnxloom.dims import Dim, Size, symbols_of
from onnxloom.limits import MAX_TENSOR_BYTES
from onnxloom.shapes.result import MOST_VALUES

# An element of a small tensor of integers: its formula, or else how to read it.
Entry: TypeAlias = Size | Expr


def entries_in(given: Integers, length: int | None = None) -> list[Entry]:
    """`length` is what a valid list has, for one whose own length is open."""
    if not isinstance(given, Operand):
        return list(sizes_in(given))
    expect_kind(given, "iu")
    if length is not None and isinstance(product(given.shape), Dim):
        given = given.builder.reshape(given, [length])
    count = product(given.shape)
    if not isinstance(count, int) or count > MOST_VALUES:
        raise UnsupportedError("the length of a list of sizes or positions is not constant")
    values = given.known.values
    known = [None] * count if values is None else list(values.flat)
    flat = given.builder.reshape(given, [count]) if None in known else given
    return [flat.at([Index(offset=i)]).cast(INT64) if size is None else size for i, size in enumerate(known)]


def only_element(operand: Operand, name: str) -> Expr:
    count = product(operand.shape)
    expect(count == 1 or isinstance(count, Dim), f"its {name} is not one number")
    operand.builder.equal(count, 1)
    return operand.at([Index()] * operand.rank)


def only_entry(given: Integers, name: str) -> Entry:
    entries = entries_in(given, 1)
    expect(len(entries) == 1, f"its {name} is not one number")
    return entries[0]


def as_number(x: Operand) -> Operand:
    """A count or a condition as an int64 scalar."""
    expect(x.dtype.kind in "ib", "its count or condition is no integer or boolean")
    return x.builder.reshape(x, ()).map(lambda value: value.cast(INT64))


def value_of(entry: Entry) -> Expr:
    return entry if isinstance(entry, Expr) else index_value(entry)


def is_formula_of(shape: Shape, *operands: Integers) -> bool:
    """Whether inference could tell these sizes from the operands, and invented no symbol.

    Those after the first hold settings. Inference may tell a size without them, but only a run can then check them.
    """
    given = [operand for operand in operands if isinstance(operand, Operand)]
    if not all(operand.known.is_fully_known for operand in given[1:]):
        return False
    values = (value for operand in given if operand.known.formulas is not None for value in operand.known.formulas.flat)
    sizes = (*(size for operand in given for size in operand.shape), *(v for v in values if isinstance(v, Dim)))
    return symbols_of(*shape) <= symbols_of(*sizes)


def provided(value: Expr, *conditions: Expr) -> Expr:
    """`value`, from a kernel that reports a fault unless all the conditions hold."""
    if not conditions:
        return value
    holds = reduce(lambda first, second: first.apply("and", second), conditions)
    return keeping_checks(value, Expr("checked", INT64, (holds.select(literal(0, INT64), 1),), 1))


def check(builder: Builder, *conditions: Expr) -> None:
    """Makes it a fault unless all the conditions hold, whatever else is computed."""
    builder.compute((), lambda _: provided(literal(0, INT64), *conditions))


def keeping_checks(value: Expr, *checks: Expr) -> Expr:
    """`value`, made to depend on checked indices that it has no use for. Such an index is never negative."""
    return reduce(lambda kept, check: (check < 0).select(0, kept), checks, value)


def measured(entry: Entry, builder: Builder, measure: Measure, *conditions: Expr) -> Size:
    """The entry as a size. It is a fault if it is negative or too large, or if a condition fails."""
    if not isinstance(entry, Expr):
        return entry
    size = entry.apply("max", 0).apply("min", MAX_TENSOR_BYTES)
    return measure(builder.compute((), lambda _: provided(size, size.apply("eq", entry), *conditions)))


def within_limit(x: Operand) -> Operand:
    """A tensor that is never stored must still be refused, not looped over for days."""
    x.builder.at_most(product(x.shape), MAX_TENSOR_BYTES // x.dtype.itemsize)
    return x
