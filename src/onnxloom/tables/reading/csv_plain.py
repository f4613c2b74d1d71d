"""Parses the plain part of a CSV file on every core. With no quotes, any line end is a place to cut it."""

from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.csv

_BLOCKS_AT_A_TIME = 8


def plain_blocks(
    file: pa.NativeFile, types: Mapping[str, pa.DataType], separator: str, decimal: str, block_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Stops before a stretch that has a quote, an odd row or a cell of another type, and leaves `file` there."""
    options = (
        pyarrow.csv.ReadOptions(block_size=block_bytes, column_names=list(types)),
        pyarrow.csv.ParseOptions(delimiter=separator, quote_char=False),
        convert_options(types, decimal),
    )
    while length := len(stretch := file.read(_BLOCKS_AT_A_TIME * block_bytes)):
        end = stretch.rfind(b"\n") + 1
        table = None if b'"' in stretch else _parsed(pa.py_buffer(stretch)[:end], options)
        file.seek(-length if table is None else end - length, 1)
        if table is None:
            return
        yield from table.to_batches()


def convert_options(types: Mapping[str, pa.DataType], decimal: str = ".") -> pyarrow.csv.ConvertOptions:
    return pyarrow.csv.ConvertOptions(
        column_types=types, null_values=[""], strings_can_be_null=True, check_utf8=False, decimal_point=decimal
    )


def _parsed(lines: pa.Buffer, options: tuple[object, ...]) -> pa.Table | None:
    try:
        return pyarrow.csv.read_csv(pa.BufferReader(lines), *options) if lines.size else None
    except pa.ArrowInvalid:
        return None
