"""The offline page: what matters over all the rows, and the values of the first few."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from onnxloom.errors import OnnxLoomError, printable
from onnxloom.explanation.reasons import by_output, output_number
from onnxloom.pages.document import page_html
from onnxloom.tables.columns.cells import plain
from onnxloom.tables.writing.csv_text import as_text
from onnxloom.values import Tensor

if TYPE_CHECKING:
    from onnxloom.explanation.result import Explanation

PAGE_ROWS = 1000
_MOST_VALUES = 1_000_000


class Page:
    """Gathers runs of rows in flat memory, from any thread and in any order.

    It opens on the class or target `of`. `option` is how its user asks for a number of rows, with {} for the number.
    """

    def __init__(self, title: str, most_rows: int, of: int | str | None, option: str) -> None:
        if not (hasattr(most_rows, "__index__") and most_rows >= 1):
            raise OnnxLoomError(f"The rows of a page must be a positive integer, not {most_rows!r}.")
        self._title, self._most_rows, self._lock = title, most_rows, threading.Lock()
        self._of, self._option = of, option
        self._count, self._facts = 0, dict[str, Any]()
        self._sizes: Any = 0
        self._finite: Any = 0
        self._shown: list[tuple[tuple[int, int], dict[str, Any]]] = []

    def add(
        self,
        explanation: Explanation,
        kept: Mapping[str, Any],
        file: int = 0,
        numbers: Tensor | None = None,
        file_name: str = "",
    ) -> None:
        """`numbers` are those of the rows in their `file`, from 0. Only one file of several has a `file_name`."""
        values, errors = by_output(explanation.values, 3), by_output(explanation.standard_errors, 3)
        numbers, finite = np.arange(len(values)) if numbers is None else numbers, np.isfinite(values)
        most = min(self._most_rows, max(_MOST_VALUES // math.prod(values.shape[1:]), 1))
        with self._lock:
            self._count += len(values)
            self._sizes, self._finite = self._sizes + np.abs(values).sum(0, where=finite), self._finite + finite.sum(0)
            if not self._facts.get("base"):
                self._facts = _facts(explanation) | {
                    "of": None if self._of is None else output_number(explanation, self._of),
                    "ids": [*map(printable, kept)],
                    "most": max(_MOST_VALUES // math.prod(values.shape[1:]), 1),
                }
            if not len(values) or (len(self._shown) == most and self._shown[-1][0] < (file, numbers[0])):
                return
            cells = zip(*(_texts(explanation._batch.cells(n), most) for n in range(values.shape[1])), strict=True)
            ids = [_texts(column, most) for column in kept.values()]
            for row, (number, own) in enumerate(zip(numbers.tolist(), cells, strict=False)):
                shown = {"number": number, "ids": [texts[row] or "(missing)" for texts in ids], "cells": own}
                shown |= {"values": _numbers(values[row].T)} | ({"file": printable(file_name)} if file_name else {})
                shown |= {"errors": _numbers(errors[row].T)} if explanation.method == "sampled" else {}
                self._shown.append(((file, number), shown))
            self._shown = sorted(self._shown, key=lambda entry: entry[0])[:most]

    def html(self) -> str:
        means = _numbers((self._sizes / np.maximum(self._finite, 1)).T)
        data = self._facts | {"count": self._count, "means": means, "rows": [shown for _, shown in self._shown]}
        return page_html(__package__, "page", ["page"], self._title, data | {"option": self._option})


def _facts(explanation: Explanation) -> dict[str, Any]:
    return {
        "features": list(map(printable, explanation.feature_names)),
        "outputs": [printable(str(name)) for name in explanation.output_names],
        "base": by_output(explanation.base_values, 2)[:1].reshape(-1).tolist(),
        **{"output": printable(explanation.output), "classifier": explanation._is_classifier},
        **{"scale": explanation.scale, "link": explanation._link, "method": explanation.method},
    }


def _numbers(matrix: Tensor) -> list[list[float | None]]:
    return [[float(f"{number:.7g}") if math.isfinite(number) else None for number in row] for row in matrix.tolist()]


def _texts(column: pa.Array | pa.ChunkedArray, count: int) -> list[str | None]:
    return [text and printable(text) for text in as_text(plain(column[:count])).to_pylist()]
