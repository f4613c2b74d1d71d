"""How far two values are apart."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from onnxloom.graph.model import Graph
from onnxloom.kernels.ml.scores import read_transform
from onnxloom.reports import counted, number
from onnxloom.values import Tensor, Value, is_float, type_of

DEFAULT_RTOL, DEFAULT_ATOL = 1e-4, 1e-6
_MOST_SAMPLED = 10_000
_KEEP_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True, kw_only=True)
class Gap:
    """`count` of `size` elements are out of tolerance, in these `rows` of the first axis.

    The farthest of them is at `index`, where the two sides have `values`. `mismatch` is set instead where the
    values cannot be laid side by side. `rounded` more are apart only by a rounding step of a quantized tensor.
    """

    count: int = 0
    size: int = 0
    max_absolute: float = 0.0
    max_relative: float = 0.0
    rows: tuple[int, ...] = ()
    index: tuple[int, ...] = ()
    values: tuple[Any, ...] = ()
    mismatch: str | None = None
    rounded: int = 0

    @property
    def agrees(self) -> bool:
        return not (self.count or self.mismatch)

    def how_far(self) -> str:
        if self.mismatch:
            return self.mismatch
        first, second = (number(value, 9) for value in self.values)
        by = f" by up to {self.max_absolute:.4g}" if self.max_absolute else ""
        where = f"at {list(self.index)}: " if self.index else ""
        return f"{self.count:,} of {counted(self.size, 'element')} differ{by} ({where}{first} against {second})"


def default_atol(graph: Graph, name: str, sides: Iterable[Value]) -> float:
    """For an output it shrinks with the values, or any two models of tiny outputs would agree.

    A tiny inner value may be the mere rounding of larger ones, and a tiny probability that of 1.
    """
    if name not in graph.output_names or _is_logistic(graph, name):
        return DEFAULT_ATOL
    floats = [side for side in sides if isinstance(side, np.ndarray) and is_float(side.dtype)]
    sizes = (np.abs(side.astype(np.float64)).max(initial=0, where=np.isfinite(side)) for side in floats)
    return DEFAULT_ATOL * min(1.0, float(max(sizes, default=1)))


def _is_logistic(graph: Graph, name: str) -> bool:
    while (node := graph.producers.get(name)) and node.is_op(*_KEEP_VALUES):
        name = node.inputs[0]
    if node is None:
        return False
    return node.is_op("Sigmoid") or ("post_transform" in node.attributes and read_transform(node) == "LOGISTIC")


def gap_between(first: Value, second: Value, rtol: float | None, atol: float, step: Tensor | float = 0) -> Gap:
    """Floats agree within `atol + rtol * size`, where the size is the element's or, if larger, a typical element's.

    So rounding near zero is no difference. NaN agrees with NaN, and floats of different widths compare by value.
    Quantized values may also be one `step` apart.
    """
    first, second = as_array(first, second), as_array(second, first)
    if isinstance(first, list) and isinstance(second, list):
        if len(first) != len(second):
            return Gap(mismatch=f"sequences of {len(first)} and of {len(second)} items")
        gaps = [gap_between(*pair, rtol, atol) for pair in zip(first, second, strict=True)]
        rows = tuple(row for row, gap in enumerate(gaps) if not gap.agrees)
        worst = max(rows or range(len(gaps)), key=lambda row: gaps[row].max_absolute, default=None)
        if worst is None:
            return Gap()
        count, size = sum(gap.count for gap in gaps), sum(gap.size for gap in gaps)
        return replace(gaps[worst], count=count, size=size, rows=rows, index=(worst, *gaps[worst].index))
    if first is None and second is None:
        return Gap()
    arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    if not arrays or first.shape != second.shape or _family(first) != _family(second):
        return Gap(mismatch=f"{type_of(first)} against {type_of(second)}")
    return _array_gap(first, second, rtol, atol, step)


def as_array(value: Value, other: Value = None) -> Value:
    """A map as an array of its values, and a list of maps as a matrix, in the order of the keys of `other`."""
    rows, others = ([item] if isinstance(item, dict) else item for item in (value, other))
    if not (isinstance(rows, list) and rows and isinstance(rows[0], dict)):
        return value
    # Saved answers in JSON have text for keys.
    keys = list(map(str, rows[0]))
    if isinstance(others, list) and others and isinstance(others[0], dict):
        if sorted(keys) != sorted(map(str, others[0])):
            return rows[0]
        keys.sort()
    named = [{str(key): item for key, item in row.items()} for row in rows]
    matrix = np.array([[row.get(key, np.nan) for key in keys] for row in named])
    return matrix[0] if isinstance(value, dict) else matrix


def typical_size(array: Tensor) -> float:
    """The median magnitude of the elements that are finite and not zero."""
    sample = np.abs(array.reshape(-1)[:: array.size // _MOST_SAMPLED | 1])
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return float(np.median(sample)) if sample.size else 0.0


def absolute_errors(first: Tensor, second: Tensor) -> Tensor:
    """Zero where both hold the same NaN or infinity, and infinite where only one does."""
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
        return np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0.0, errors)


def _family(array: Tensor) -> str:
    if array.dtype.kind in "OSUT":
        return "text"
    return "float" if is_float(array.dtype) or array.dtype.kind == "c" else "integer"


def _array_gap(first: Tensor, second: Tensor, rtol: float | None, atol: float, step: Tensor | float) -> Gap:
    family = _family(first)
    if first.size == 0:
        return Gap()
    if family == "text":
        apart = np.asarray(first != second)
        errors = sizes = np.zeros(first.shape)
    else:
        wide = np.complex128 if "c" in (first.dtype.kind, second.dtype.kind) else np.float64
        reference = second.astype(wide)
        errors = absolute_errors(first.astype(wide), reference)
        sizes = np.maximum(np.nan_to_num(np.abs(reference), posinf=0), typical_size(reference))
        if family == "float":
            coarsest = max(float(ml_dtypes.finfo(array.dtype).eps) for array in (first, second))
            apart = errors > atol + (max(DEFAULT_RTOL, 4 * coarsest) if rtol is None else rtol) * sizes
        else:
            apart = np.asarray(first != second)
    # A step of a float32 grid is itself rounded.
    rounded = apart & (errors <= step * 1.001) & (np.asarray(step) > 0)
    apart = apart & ~rounded
    index = np.unravel_index(np.argmax(np.where(apart, errors + 1, 0)), first.shape)
    with np.errstate(all="ignore"):
        relative = np.where(errors > 0, errors / sizes, 0)
    return Gap(
        count=int(np.count_nonzero(apart)),
        size=first.size,
        rounded=int(np.count_nonzero(rounded)),
        max_absolute=float(errors.max()),
        max_relative=float(relative.max()),
        rows=tuple(np.flatnonzero(np.reshape(apart, (len(first) if first.ndim else 1, -1)).any(axis=1)).tolist()),
        index=tuple(map(int, index)),
        values=(first.item(index), second.item(index)),
    )
