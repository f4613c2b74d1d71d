"""A few numbers that stand for a value of any kind."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxloom.errors import OnnxLoomError
from onnxloom.graph.model import SparseTensor
from onnxloom.reports import Block, Report, Table, number, plain
from onnxloom.values import STRING, Tensor, TensorType, Value, is_float, type_of

SUMMARY_HEADERS = ("type", ">min", ">max", ">mean", "note")


@dataclass(frozen=True, repr=False)
class ValueSummary(Report):
    """`minimum` and `maximum` pass over NaN, and `mean` over the infinities too. Each is None if nothing is left.

    Text has a minimum and a maximum in code-point order, and no mean. Complex numbers count by their magnitude.
    """

    type: str
    size: int
    minimum: Any = None
    maximum: Any = None
    mean: float | None = None
    nan_count: int = 0
    inf_count: int = 0

    def cells(self) -> tuple[str, ...]:
        """A row under `SUMMARY_HEADERS`."""
        return self.type, number(self.minimum), number(self.maximum), number(self.mean), self._note()

    def to_dict(self) -> dict[str, Any]:
        return plain(self)

    def _note(self) -> str:
        counts = ((self.nan_count, "NaN"), (self.inf_count, "inf"))
        return ", ".join(f"{count:,} {what}" for count, what in counts if count) if self.size else "empty"

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        yield Table(SUMMARY_HEADERS, [self.cells()])

    def __repr__(self) -> str:
        named = (("min", self.minimum), ("max", self.maximum), ("mean", self.mean))
        parts = [f"{name} {number(value)}" for name, value in named if value is not None] + [self._note()]
        return f"{self.type}: {', '.join(filter(None, parts))}"


def summarize(value: Value) -> ValueSummary:
    """The type, minimum, maximum, mean and NaN count of an array, sparse array, sequence, map or empty optional."""
    if hasattr(value, "tocoo"):
        value = value.tocoo(copy=True)
        value.sum_duplicates()
        return _sparse_summary(value.data, value.shape)
    if isinstance(value, SparseTensor):
        return _sparse_summary(value.values, value.shape)
    if isinstance(value, tuple):
        value = list(value)
    elif not (value is None or isinstance(value, list | dict)):
        value = np.asarray(value)
    try:
        return _summary(str(type_of(value)), elements(value))
    except TypeError:
        raise OnnxLoomError("Only numbers or text, and sequences and maps of them, have a summary.") from None


def elements(value: Value) -> Tensor:
    """All the elements of a value in one flat array."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return np.zeros(0) if value is None else np.asarray(value).reshape(-1)
    if value and isinstance(value[0], dict):
        value = [item for row in value for item in row.values()]
    if not value or np.isscalar(value[0]):
        return np.array(value)
    return np.concatenate([elements(item) for item in value])


def bytes_of(value: Value) -> int:
    return int((value if isinstance(value, np.ndarray) else elements(value)).nbytes)


def is_finite(value: Value) -> bool:
    flat = elements(value)
    return not (is_float(flat.dtype) or flat.dtype.kind == "c") or bool(np.isfinite(flat).all())


def _sparse_summary(stored: Tensor, shape: tuple[int, ...]) -> ValueSummary:
    size, text = math.prod(shape), str(TensorType(stored.dtype, tuple(map(int, shape)), sparse=True))
    if stored.size == size:
        return _summary(text, stored)
    # One zero stands for all that are not stored; only the mean has to be weighed again.
    summary = _summary(text, np.append(stored, np.array(["" if stored.dtype == STRING else 0], stored.dtype)))
    skipped = summary.nan_count + summary.inf_count
    mean = summary.mean and summary.mean * (summary.size - skipped) / (size - skipped)
    return replace(summary, size=size, mean=mean)


def _summary(type_text: str, flat: Tensor) -> ValueSummary:
    if flat.size == 0:
        return ValueSummary(type_text, 0)
    if flat.dtype.kind in "OSUT":
        items = flat.tolist()
        return ValueSummary(type_text, flat.size, min(items), max(items))
    if flat.dtype.type.__module__ != "numpy":
        flat = flat.astype(np.float32 if is_float(flat.dtype) else np.int64)
    with np.errstate(all="ignore"):
        flat = np.abs(flat) if flat.dtype.kind == "c" else flat
        if flat.dtype.kind != "f" or np.isfinite(flat).all():
            return ValueSummary(type_text, flat.size, flat.min().item(), flat.max().item(), _mean(flat))
        known = flat[~np.isnan(flat)]
        finite = known[np.isfinite(known)]
        low, high = (known.min().item(), known.max().item()) if known.size else (None, None)
        return ValueSummary(
            type_text, flat.size, low, high, _mean(finite), flat.size - known.size, known.size - finite.size
        )


def _mean(flat: Tensor) -> float | None:
    return float(flat.mean(dtype=np.float64)) if flat.size else None
