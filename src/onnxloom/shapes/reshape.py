"""Reshape, where a size that happens to be 0 means "as before", and -1 "what remains"."""

import itertools
import math
from collections.abc import Hashable, Sequence

from onnxloom.dims import Dim, Size, bounds_of, nonzero_or
from onnxloom.dims.bounds import Ranges
from onnxloom.dims.dim import from_terms
from onnxloom.shapes.context import Context
from onnxloom.shapes.operands import Integers, entries_of
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult

_MOST_FACTORS = 7


@rule("Reshape")
def reshape(x: ShapeResult, shape: Integers = None, *, allowzero: int = 0, context: Context) -> ShapeResult:
    asked = entries_of(shape)
    if asked.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in asked):
        raise ValueError(f"the shape {list(asked)} may have one -1, and no other negative size")
    # A formula that can be -1 is of no use, unless the one -1 allowed is taken.
    sizes = [
        size if size is not None and size != -1 and (-1 in asked or context.is_nonnegative(size)) else None
        for size in asked
    ]
    if x.shape is None:
        return x.like(size if size is not None and (allowzero or bounds_of(size)[0] > 0) else None for size in sizes)
    if not allowzero:
        sizes = _with_zeros_copied(sizes, x.shape, -1 in asked, context)
    total: Size = math.prod(x.shape)
    known: Size = math.prod(size for size in sizes if size is not None)
    if None not in sizes:
        if isinstance(total, int) and isinstance(known, int) and total != known:
            raise ValueError(f"{total} elements do not fit the shape {list(asked)}")
        context.equal(total, known)
    elif sizes.count(None) == 1 and (-1 in asked or context.is_nonnegative(known - 1)):
        context.at_most(1, known)
        sizes[sizes.index(None)] = context.divisible(total, known)
    return x.like(sizes)


def _with_zeros_copied(
    sizes: Sequence[Size | None], old: Sequence[Size], has_rest: bool, context: Context
) -> list[Size | None]:
    if 0 in sizes[len(old) :]:
        raise ValueError("a 0 in the shape copies an axis that the input lacks")
    for size in sizes[len(old) :]:
        if size is not None:
            context.at_most(1, size)
    ranges = context.scope.ranges
    sizes = [old[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    copied = [
        None if size is None else nonzero_or(size, before, ranges) for size, before in zip(sizes, old, strict=False)
    ]
    copied += sizes[len(old) :]
    if copied == sizes or sizes.count(None) > has_rest:
        return copied
    copying = _axes_that_can_copy(sizes, old, has_rest, ranges)
    return [copied[axis] if axis in copying else size for axis, size in enumerate(sizes)]


def _axes_that_can_copy(sizes: Sequence[Size | None], old: Sequence[Size], has_rest: bool, ranges: Ranges) -> set[int]:
    """Mostly, a 0 that copied another size would make the counts of elements differ, so no run gets that far.

    This tries every choice of factors that are 0, and gives the axes that change in a choice that can run.
    """
    new_factors, old_factors = ([_zero_factors(size, ranges) for size in shape] for shape in (sizes, old))
    factors = set[Hashable]().union(*new_factors, *old_factors)
    if len(factors) > _MOST_FACTORS:
        return set(range(len(sizes)))
    copying = set[int]()
    for zeros in (set(some) for count in range(len(factors)) for some in itertools.combinations(factors, count + 1)):
        was_zero = [bool(zeros & own) for own in old_factors]
        asked_zero = [axis for axis, own in enumerate(new_factors) if zeros & own]
        if any(axis >= len(old) for axis in asked_zero):
            continue
        is_empty = any(was_zero[axis] for axis in asked_zero)
        if not is_empty if has_rest else is_empty == any(was_zero):
            copying.update(axis for axis in asked_zero if not was_zero[axis])
    return copying


def _zero_factors(size: Size | None, ranges: Ranges) -> set[Hashable]:
    """What must be 0 for `size` to be."""
    if not isinstance(size, Dim):
        return {0} if size == 0 else set()
    factors = [from_terms([((atom,), 1)]) for atom in size.terms[0][0]] if len(size.terms) == 1 else [size]
    return {factor for factor in factors if bounds_of(factor, ranges)[0] <= 0}
