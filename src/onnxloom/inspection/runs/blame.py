"""Follows each NaN and infinity from where it starts, to tell those that reach an output from those that do not.

A mask's -inf and a real overflow often meet in one tensor. So a node that passes such values on is run again for each
origin, with the others mended, and an origin lives on only while it spoils the result by itself.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxloom.executable.plan import as_results
from onnxloom.inspection.runs.records import NonFinite
from onnxloom.inspection.values import elements
from onnxloom.values import Tensor, Value

# A loop can start a new one in every iteration.
_MOST_STRANDS = 4


class Strand(NamedTuple):
    """One origin's share in a value. `nan` is where it turned to NaN.

    `alone` is the value as it would be with every other origin mended, or None if that is the value itself.
    """

    origin: NonFinite
    nan: NonFinite | None
    alone: Tensor | None = None


class _Taint(NamedTuple):
    strands: list[Strand]
    # The value with every origin mended, if known.
    clean: Tensor | None
    # Ties the entry to the life of its value, whose id is the key.
    keeper: object


class Blame:
    def __init__(self) -> None:
        self._taints: dict[int, _Taint] = {}

    def strands(self, *values: Value) -> list[Strand]:
        return merged(strand for value in values if id(value) in self._taints for strand in self._taints[id(value)][0])

    def knows(self, value: Value) -> bool:
        return id(value) in self._taints

    def inherit(self, value: Value, sources: Sequence[Strand], found: Callable[[], NonFinite]) -> None:
        """`value` is spoilt by all of `sources`, or starts here if there are none."""
        self._keep(value, list(sources) or [Strand(found(), None)], None, found)

    def follow(
        self,
        kernel: Callable[..., Any],
        inputs: Sequence[Value],
        position: int,
        value: Value,
        found: Callable[[], NonFinite],
    ) -> None:
        """`value` is not finite, and is the result at `position` of `kernel` on `inputs`."""
        sources = self.strands(*inputs)
        if not (sources and all(x is None or isinstance(x, np.ndarray) for x in (value, *inputs))):
            return self.inherit(value, sources, found)

        def again(origin: NonFinite | None) -> Tensor:
            given = [self._with_only(origin, x) for x in inputs]
            if all(one is other for one, other in zip(given, inputs, strict=True)):
                return value
            return as_results(kernel(*given))[position].reshape(value.shape)

        try:
            clean, results = again(None), [again(source.origin) for source in sources]
        except Exception:  # A kernel may refuse mended values in any way, and then they tell nothing.
            return self.inherit(value, sources, found)
        spoilt, strands = ~np.isfinite(value), []
        own = spoilt & ~np.isfinite(clean)
        for source, alone in zip(sources, results, strict=True):
            if own.any():
                alone = _mended(alone, own & (alone == clean))
            if (spoilt & ~np.isfinite(alone)).any():
                strands.append(source._replace(alone=None if alone is value else alone))
        if own.any() or not strands:
            strands.append(Strand(found(), None, clean if own.any() else None))
        self._keep(value, strands, _mended(clean, ~np.isfinite(clean)), found)

    def _with_only(self, origin: NonFinite | None, value: Value) -> Value:
        if (taint := self._taints.get(id(value))) is None:
            return value
        for strand in taint.strands:
            if strand.origin is origin:
                return value if strand.alone is None else strand.alone
        return _mended(value, ~np.isfinite(value)) if taint.clean is None else taint.clean

    def _keep(self, value: Value, strands: list[Strand], clean: Tensor | None, found: Callable[[], NonFinite]) -> None:
        if _has_nan(value):
            # Two infinities may give NaN only together.
            is_new = not any(strand.nan for strand in strands)
            strands = [s._replace(nan=found()) if not s.nan and (is_new or _has_nan(s.alone)) else s for s in strands]
        key, taints = id(value), self._taints
        keeper = weakref.ref(value, lambda _: taints.pop(key, None)) if isinstance(value, np.ndarray) else value
        taints[key] = _Taint(_bounded(strands), clean, keeper)


def merged(strands: Iterable[Strand]) -> list[Strand]:
    """One strand for each origin, in the order of the run, with no value."""
    found: dict[NonFinite, Strand] = {}
    for origin, nan, _ in strands:
        found[origin] = Strand(origin, (origin in found and found[origin].nan) or nan)
    return _bounded(sorted(found.values(), key=lambda strand: strand.origin.order))


def _bounded(strands: list[Strand]) -> list[Strand]:
    return strands if len(strands) <= _MOST_STRANDS else [*strands[: _MOST_STRANDS - 1], strands[-1]]


def _mended(value: Tensor, where: Tensor) -> Tensor:
    # 1 is safe in a divisor, a root and a logarithm.
    return np.where(where, np.ones((), value.dtype), value)


def _has_nan(value: Value) -> bool:
    return bool(np.isnan(elements(value)).any())
