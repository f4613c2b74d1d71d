"""One cell of a record as an element of a feed, by the rules in docs/tables.md. `shipping/js/cells.js` is its twin."""

import datetime
import math
import numbers
import re
from decimal import Decimal
from typing import Any

import numpy as np

from onnxloom.values import DType, decode_text

# What R, spreadsheets, databases and pandas write for a missing number.
MISSING_MARKS = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "<NA>", "\\N")
# Thousands are taken as such only where they cannot be decimals: before a fraction, or set off by spaces.
GROUPED_NUMBER = "^[-+]?\\d{1,3}(([,' \xa0\u202f]\\d{3})+\\.\\d+|([ \xa0\u202f]\\d{3})+)$"
_INTEGER = re.compile(r"([-+]?\d+)(\.0*)?", re.ASCII)
_FLOAT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.ASCII | re.IGNORECASE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d{1,6})?)?)?)?", re.ASCII)
NOT_A_DATE = "is not a date like 2024-01-31 or 2024-01-31 14:30:00, with no time zone"
_NOT_TAKEN = "and the estimator that this model was converted from takes none in that column"
NO_GAPS, NO_INFINITY = f"is a gap, {_NOT_TAKEN}", f"is an infinity, {_NOT_TAKEN}"
_TRUTH = {"false": 0, "true": 1}


class BadCellError(ValueError):
    """The text finishes the sentence "The cell ..."."""


def is_gap(cell: Any) -> bool:
    # A wheel cannot import pandas to know its marks.
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(cell, float | np.floating) and math.isnan(cell)


def as_text(cell: Any) -> str:
    """Of a cell that is no gap."""
    if isinstance(cell, bytes):
        return decode_text(cell)
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    if not isinstance(cell, str | numbers.Real | Decimal | np.bool_):
        raise BadCellError("is not text")
    return str(cell)


def as_number(cell: Any) -> int | float:
    """NaN for a gap."""
    if is_gap(cell):
        return math.nan
    if isinstance(cell, str | Decimal):
        return _parsed(str(cell))
    if isinstance(cell, numbers.Integral | np.bool_):
        return int(cell)
    if not isinstance(cell, numbers.Real):
        raise BadCellError("is not a number")
    return float(cell)


def _parsed(text: str) -> int | float:
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if text in MISSING_MARKS:
        return math.nan
    if text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if re.match(GROUPED_NUMBER, text, re.ASCII):
        text = re.sub(r"[^-+.\d]", "", text)
    if not _FLOAT.fullmatch(text):
        raise BadCellError("is not a number")
    whole = _INTEGER.fullmatch(text)
    # No integer type has more digits, and a float would round those of an int64.
    return int(whole[1]) if whole and len(whole[1]) <= len(str(-(2**64))) else float(text)


def as_seconds(cell: Any) -> float:
    """Of a date, since 1970. NaN for a gap."""
    if isinstance(cell, str):
        cell = None if cell.strip() in (*MISSING_MARKS, "NaT") else cell.strip()
    if is_gap(cell):
        return math.nan
    is_date = isinstance(cell, datetime.date | np.datetime64) and getattr(cell, "tzinfo", None) is None
    if not (is_date or (isinstance(cell, str) and _DATE.fullmatch(cell))):
        raise BadCellError(NOT_A_DATE)
    try:
        return float((np.datetime64(cell, "us") - np.datetime64(0, "us")) / np.timedelta64(1, "s"))
    except ValueError:
        raise BadCellError(NOT_A_DATE) from None


def fitted(number: int | float, dtype: DType) -> int | float:
    """The number, if `dtype` can hold it."""
    if dtype.kind == "f":
        if float(np.finfo(dtype).max) < abs(number) < math.inf:
            raise BadCellError(f"is too large for {dtype}")
        return number
    if is_gap(number):
        raise BadCellError(f"is missing, and {dtype} has no NaN")
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not least <= number <= most or number % 1:
        raise BadCellError("is neither true nor false" if dtype.kind == "b" else f"does not fit {dtype}")
    return int(number)
