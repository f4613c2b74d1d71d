"""How two descriptions of values combine. `ShapeResult` offers these as methods."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxloom.dims import Dim, ShapeConstraint, Solver, broadcast, symbols_of
from onnxloom.errors import ShapeError
from onnxloom.shapes.result import UNKNOWN, OnnxKind, ShapeResult
from onnxloom.values import DType


def either(a: ShapeResult, b: ShapeResult) -> ShapeResult:
    if OnnxKind.UNKNOWN in (a.kind, b.kind):
        return ShapeResult()
    if OnnxKind.OPTIONAL in (a.kind, b.kind):
        a, b = (r if r.kind is OnnxKind.OPTIONAL else ShapeResult.optional(r, present=True) for r in (a, b))
        return ShapeResult.optional(_either_element(a, b), a.present if a.present == b.present else None)
    if a.kind is not b.kind:
        return ShapeResult()
    if a.kind is OnnxKind.SEQUENCE:
        return ShapeResult.sequence(_either_element(a, b), a.length if a.length == b.length else None)
    if a.kind is OnnxKind.MAP:
        return ShapeResult.map(a.key, _either_element(a, b))
    dtype = a.dtype if str(a.dtype) == str(b.dtype) else None
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return ShapeResult.tensor(dtype)
    result = ShapeResult.tensor(dtype, _in_common(a.shape, b.shape), sparse=a.sparse and b.sparse)
    if a.values is None or b.values is None or a.shape != b.shape:
        return result
    return result.with_values(_in_common(a.values.flat, b.values.flat))


def _in_common(first: Any, second: Any) -> list[Any]:
    return [a if a == b else None for a, b in zip(first, second, strict=True)]


def _either_element(a: ShapeResult, b: ShapeResult) -> ShapeResult | None:
    """An empty container has no say in what its elements are like."""
    for empty, other in ((a, b), (b, a)):
        if empty.length == 0 or empty.present is False:
            return other.element
    return either(a.element, b.element) if a.element and b.element else None


def merge(a: ShapeResult, b: ShapeResult) -> ShapeResult:
    solver = Solver(sorted(a.symbols) + sorted(b.symbols - a.symbols))
    try:
        return _merged(a, b, solver).map_sizes(solver.simplify)
    except (ShapeError, ValueError, ZeroDivisionError):
        raise ShapeError(f"One value cannot be both {a} and {b}.") from None


def _merged(a: ShapeResult, b: ShapeResult, solver: Solver) -> ShapeResult:
    """Tells `solver` which sizes are equal. Raises ValueError or ShapeError if the two disagree."""

    def size(first: Any, second: Any) -> Any:
        if first in (None, UNKNOWN) or second in (None, UNKNOWN):
            return second if first in (None, UNKNOWN) else first
        solver.add(ShapeConstraint("equal", (first, second)))
        return second if isinstance(second, int) else first

    if OnnxKind.UNKNOWN in (a.kind, b.kind):
        return b if a.kind is OnnxKind.UNKNOWN else a
    if a.kind is not b.kind:
        raise ValueError("the kinds differ")
    shape = b.shape if a.shape is None else a.shape
    if a.shape is not None and b.shape is not None:
        shape = tuple(size(*pair) for pair in zip(a.shape, b.shape, strict=True))
    return replace(
        a,
        dtype=_known_dtype(a.dtype, b.dtype),
        shape=shape,
        element=_merged(a.element, b.element, solver) if a.element and b.element else a.element or b.element,
        length=size(a.length, b.length),
        key=_known_dtype(a.key, b.key),
    )


def _known_dtype(a: DType | None, b: DType | None) -> DType | None:
    if a is not None and b is not None and a != b:
        raise ValueError("the dtypes differ")
    return b if a is None else a


def is_compatible(result: ShapeResult, other: Any) -> bool:
    if result.kind is OnnxKind.OPTIONAL and getattr(other, "kind", None) is not OnnxKind.OPTIONAL:
        return other is None or result.element is None or is_compatible(result.element, other)
    if _is_shape(other) and (other or result.kind is not OnnxKind.SEQUENCE):
        other = ShapeResult.tensor(None, other)
    elif not isinstance(other, ShapeResult):
        other = ShapeResult.from_value(other)
    solver = Solver()
    try:
        _merged(result, other, solver)
        for item in other.items or ():
            _merged(result.element or ShapeResult(), item, solver)
    except (ShapeError, ValueError):
        return False
    return True


def _is_shape(given: Any) -> bool:
    return isinstance(given, tuple | list) and all(isinstance(s, int | np.integer | str | Dim | None) for s in given)


def broadcast_all(*results: ShapeResult) -> ShapeResult:
    shapes = [result.shape for result in results if result.shape is not None]
    if len(shapes) < len(results):
        return results[0].like(None)
    columns = ([s[-axis] for s in shapes if len(s) >= axis] for axis in range(max(map(len, shapes)), 0, -1))
    try:
        sizes = [broadcast(*column) for column in columns]
    except ValueError as error:
        raise ShapeError(f"{' and '.join(map(str, results))} do not fit: {error}.") from None
    return results[0].like(None if UNKNOWN.symbols <= symbols_of(size) else size for size in sizes)
