"""Casts one Arrow column to the element type of an input."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxloom.executable.cells import GROUPED_NUMBER, MISSING_MARKS, NOT_A_DATE
from onnxloom.values import STRING, DType, Tensor, dtype_name, is_float

_PLAIN_NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_TRIAL_CELLS = 64
_TRUTH = ("false", "true")
_LARGEST_EXACT_INTEGER = 2**53


class CellError(ValueError):
    """The cell at `row` does not fit. The text finishes the sentence "The cell ..."."""

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(reason)
        self.row = row


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array of a type that every Arrow function takes."""
    if pa.types.is_dictionary(column.type):
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        values = [plain(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        return pa.concat_arrays(values) if values else plain(pa.array([], column.type.value_type))
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column.cast(pa.large_string()) if column.type == pa.string_view() else column


def cast_column(column: pa.Array | pa.ChunkedArray, dtype: DType, decimal: str = ".") -> Tensor:
    """Raises CellError for the first cell that `dtype` cannot hold. `decimal` is the decimal mark in text."""
    if dtype == STRING:
        return _text(plain(column))
    numbers = _numbers(column, dtype, decimal)
    if is_float(dtype):
        values = numbers.to_numpy(zero_copy_only=False)
        try:
            with np.errstate(over="raise"):
                return values.astype(dtype, copy=False)
        except FloatingPointError:
            with np.errstate(over="ignore"):
                overflows = np.isfinite(values) & np.isinf(values.astype(dtype))
            raise CellError(int(overflows.argmax()), f"is too large for {dtype_name(dtype)}") from None
    return _whole_numbers(numbers, dtype)


def seconds_since_1970(column: pa.Array) -> pa.Array:
    """Of dates and times with no zone. Text must be in ISO 8601's order, since 01/02/2024 is ambiguous."""
    kind = column.type
    if is_text(kind):
        text = pc.utf8_trim_whitespace(column)
        text = pc.if_else(pc.is_in(text, value_set=pa.array([*MISSING_MARKS, "NaT"])), None, text)
        column = _converted(text, lambda part: part.cast(pa.timestamp("us")), NOT_A_DATE)
    elif not (pa.types.is_date(kind) or (pa.types.is_timestamp(kind) and kind.tz is None)):
        is_gap = column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        refuse(~is_gap, f"is of type {kind}, not a date with no time zone")
        return pa.nulls(len(column), pa.float64())
    microseconds = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return pc.divide(microseconds.cast(pa.float64(), safe=False), 1e6)


def without_marks(column: pa.Array, marks: Sequence[str], decimal: str) -> pa.Array:
    """`column` with null for each of the `marks`. One that is a number also stands for its other spellings."""
    numbers = []
    for mark in marks:
        with suppress(ValueError):
            numbers.append(float(mark.replace(decimal, ".")))
    if is_text(column.type):
        text = pc.utf8_trim_whitespace(column)
        marked = pc.is_in(text, value_set=pa.array(marks, text.type))
        if numbers:
            spelled = pc.replace_substring(text, decimal, ".")
            values = pc.if_else(pc.match_substring_regex(spelled, _PLAIN_NUMBER), spelled, None).cast(pa.float64())
            marked = pc.or_(marked, pc.is_in(values, value_set=pa.array(numbers)))
    elif numbers and pa.types.is_floating(column.type):
        marked = pc.is_in(column, value_set=pa.array(numbers).cast(column.type, safe=False))
    elif numbers and (pa.types.is_integer(column.type) or pa.types.is_decimal(column.type)):
        marked = pc.is_in(column.cast(pa.float64(), safe=False), value_set=pa.array(numbers))
    else:
        return column
    return pc.if_else(marked, None, column)


def _text(column: pa.Array) -> Tensor:
    if pa.types.is_boolean(column.type):
        # As Python spelled them when the model was fitted.
        column = pc.if_else(column, "True", "False")
    elif pa.types.is_floating(column.type):
        column = _spelled(pc.if_else(pc.is_nan(column), None, column))
    if not is_text(column.type):
        column = _converted(column, lambda part: part.cast(pa.large_string()), "is not text")
    return column.fill_null("").to_numpy(zero_copy_only=False)


def _spelled(floats: pa.Array) -> pa.Array:
    """pandas holds whole numbers with gaps as floats, and Arrow would write a code of eleven digits as 1.2e+10."""
    wide = floats.cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less_equal(pc.abs(wide), 2.0**53))
    digits = pc.if_else(is_whole, wide, None).cast(pa.int64()).cast(pa.large_string())
    return pc.coalesce(digits, floats.cast(pa.large_string()))


def _numbers(column: pa.Array, dtype: DType, decimal: str) -> pa.Array:
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return column
    if pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return column.cast(pa.int8())
    if pa.types.is_decimal(kind):
        return _parsed(column.cast(pa.string()), dtype, ".")
    if is_text(kind):
        return _parsed(column, dtype, decimal)
    if column.null_count < len(column):
        raise CellError(pc.index(column.is_valid(), True).as_py(), f"is of type {kind}, not a number")
    return pa.nulls(len(column), pa.int8())


def _parsed(text: pa.Array, dtype: DType, decimal: str) -> pa.Array:
    exact = pa.float64() if is_float(dtype) else pa.uint64() if dtype == np.uint64 else pa.int64()
    if decimal == ",":
        # A point stands for thousands here, so it becomes another mark for them.
        for old, new in ((".", "'"), (",", ".")):
            text = pc.replace_substring(text, old, new)
    if pc.any(marked := pc.is_in(text, value_set=pa.array(MISSING_MARKS))).as_py():
        text = pc.if_else(marked, None, text)
    # Arrow is slow to fail on many cells, so a few are tried first.
    with suppress(pa.ArrowInvalid):
        text[:_TRIAL_CELLS].cast(exact)
        return plain(text.cast(exact))
    text = _tidied(plain(text))
    if exact != pa.float64():
        # If this fails, the cells read as floats show which of them is no whole number.
        with suppress(pa.ArrowInvalid):
            return pc.replace_substring_regex(text, r"^\+?(-?\d+)(\.0*)?$", r"\1").cast(exact)
    try:
        numbers = _converted(text, lambda part: part.cast(pa.float64()), "is not a number")
    except CellError as error:
        if re.fullmatch(r"[-+]?\d*[,']\d+", text[error.row].as_py()):
            mark = "comma" if decimal == "," else "point"
            raise CellError(error.row, f"is not a number with a decimal {mark} and no thousands mark") from None
        raise
    if exact != pa.float64():
        refuse(np.abs(numbers.to_numpy(zero_copy_only=False)) >= _LARGEST_EXACT_INTEGER, "is too large to be exact")
    return numbers


def _tidied(text: pa.Array) -> pa.Array:
    text = pc.replace_substring(pc.utf8_trim_whitespace(text), "\N{MINUS SIGN}", "-")
    if (grouped := pc.match_substring_regex(text, GROUPED_NUMBER)).true_count:
        text = pc.if_else(grouped, pc.replace_substring_regex(text, r"[^-+.\d]", ""), text)
    truth = pc.index_in(pc.ascii_lower(text), value_set=pa.array(_TRUTH)).cast(text.type)
    return pc.if_else(pc.is_in(text, value_set=pa.array(MISSING_MARKS)), None, pc.coalesce(truth, text))


def _converted(column: pa.Array, convert: Callable[[pa.Array], pa.Array], reason: str) -> pa.Array:
    """Arrow does not say which cell failed, so the column is halved until one is left."""
    try:
        return convert(column)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        start, stop = 0, len(column)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            convert(column[start:middle])
            start = middle
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            stop = middle
    raise CellError(start, reason)


def _whole_numbers(numbers: pa.Array, dtype: DType) -> Tensor:
    name = dtype_name(dtype)
    missing = numbers.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    refuse(missing, f"is missing, and {name} has no NaN")
    values = numbers.to_numpy(zero_copy_only=False)
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    refuse(cast != values, "is neither true nor false" if dtype.kind == "b" else f"does not fit {name}")
    return cast


def refuse(faulty: Tensor, reason: str) -> None:
    if faulty.any():
        raise CellError(int(faulty.argmax()), reason)
