"""Changes to the table, each of which takes one suspected cause away."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxloom.converting.estimator import parts_within
from onnxloom.values import Tensor
from onnxloom.verification.data import Change, Data

# Some 30 steps of float32: past any rounding, and far too little to matter otherwise.
_NUDGE = 4e-6


def as_float32(number: int, cells: Tensor) -> Tensor | None:
    return cells.astype(np.float32).astype(cells.dtype) if cells.dtype.kind in "fi" else None


def nudges(data: Data) -> list[Change]:
    """Up and down, off any threshold. Whole numbers may be codes and zeros may be gaps, so they stay."""
    sizes = {}
    for number, cells in enumerate(data.vectors()):
        finite = cells[np.isfinite(cells)] if cells.dtype.kind == "f" else ()
        if len(finite) and np.any(finite != np.round(finite)):
            sizes[number] = np.median(np.abs(finite))

    def nudge(step: float) -> Change:
        def change(number: int, cells: Tensor) -> Tensor | None:
            if number not in sizes:
                return None
            return np.where(cells == 0, 0, cells + step * (np.abs(cells) + sizes[number])).astype(cells.dtype)

        return change

    return [nudge(_NUDGE), nudge(-_NUDGE)]


def fills(data: Data, blank: float | None) -> list[Change]:
    """Put values of the same column into the gaps. One filling alone might miss a faulty branch by luck."""
    present = [cells[~_is_gap(cells, blank)] for cells in data.vectors()]

    def fill(share: float) -> Change:
        def change(number: int, cells: Tensor) -> Tensor | None:
            gaps, values = _is_gap(cells, blank), present[number]
            return _with(cells, gaps, values[int(share * len(values))]) if len(values) else None

        return change

    return [fill(0.25), fill(0.75)]


def usual_categories(data: Data, encoder: Any) -> list[Change]:
    """Put a column's most common value in the place of those that the encoders within `encoder` set apart."""
    usual: list[set[Any]] = []
    for part in (part for part in parts_within(encoder) if hasattr(part, "categories_")):
        rare = getattr(part, "infrequent_categories_", None) or [None] * len(part.categories_)
        usual += [
            set(known) - set(() if few is None else few) for known, few in zip(part.categories_, rare, strict=True)
        ]
    fitted = {}
    for number, cells in enumerate(data.vectors() if usual else ()):
        counts = Counter(cells[~_is_gap(cells, None)].tolist())
        known = max(usual, key=lambda known: _held(counts, known))
        if 2 * _held(counts, known) > counts.total():
            fitted[number] = known, next(value for value, _ in counts.most_common() if value in known)

    def change(number: int, cells: Tensor) -> Tensor | None:
        if number not in fitted:
            return None
        known, common = fitted[number]
        return _with(cells, np.array([cell not in known for cell in cells.tolist()]) & ~_is_gap(cells, None), common)

    return [change]


def plain_words(step: Any) -> list[Change]:
    """Write each text as the ASCII words that the vectorizers within `step` find in it, with a space between."""
    vectorizers = [part for part in parts_within(step) if hasattr(part, "build_tokenizer")]

    def change(number: int, cells: Tensor) -> Tensor | None:
        if not vectorizers or cells.dtype.kind not in "OU":
            return None
        prepare, split = vectorizers[0].build_preprocessor(), vectorizers[0].build_tokenizer()
        texts = [" ".join(filter(str.isascii, split(prepare(c)))) if isinstance(c, str) else c for c in cells.tolist()]
        # A column of single words may be an encoder's categories.
        return np.array(texts, cells.dtype) if any(" " in str(cell) for cell in cells.tolist()) else None

    return [change]


def _held(counts: Counter[Any], known: Iterable[Any]) -> int:
    return sum(counts[value] for value in known)


def _with(cells: Tensor, where: Tensor, value: Any) -> Tensor | None:
    if not where.any():
        return None
    changed = cells.copy()
    changed[where] = value
    return changed


def _is_gap(cells: Tensor, blank: float | None) -> Tensor:
    if cells.dtype.kind == "O":
        # pandas' NA equals neither itself nor anything else, and has no truth value.
        return np.array([cell is None or str(cell == cell) != "True" or cell == "" for cell in cells.tolist()], bool)
    gaps = cells != cells
    return gaps | (cells == blank) if blank is not None and cells.dtype.kind in "fiu" else gaps
