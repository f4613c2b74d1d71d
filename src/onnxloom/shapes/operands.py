"""Reading the lists of integers that are inputs in newer opsets and attributes in older ones."""

from collections.abc import Sequence
from typing import TypeAlias

from onnxloom.dims import Size
from onnxloom.shapes.result import ShapeResult

Integers: TypeAlias = ShapeResult | Sequence[int] | None


def constant_ints(given: Integers) -> tuple[int, ...] | None:
    """The list, which is empty if omitted, or None if it is not a constant."""
    if not isinstance(given, ShapeResult):
        return tuple(given or ())
    return () if given.shape == (0,) else given.ints


def entries_of(given: Integers) -> tuple[Size | None, ...]:
    """The list, with None for each unknown entry. Raises UndecidedError if its length is unknown."""
    return given.entries if isinstance(given, ShapeResult) else tuple(given or ())
