"""What a table calls the columns that feed each input."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxloom.graph.model import ValueInfo
from onnxloom.tables.columns.matching import Binding, Request
from onnxloom.tables.read import array_path
from onnxloom.tables.reading.csv_layout import CsvOptions
from onnxloom.tables.reading.frames import frame_of
from onnxloom.tables.reading.sources import open_tables, table_paths
from onnxloom.training.data.rows import ColumnNames


def names_in_frame(inputs: Sequence[ValueInfo], frame: Any) -> ColumnNames:
    return _names(frame_of(frame).rows(Request.of(inputs, (), None)).binding)


def names_in_file(
    inputs: Sequence[ValueInfo], path: str, target: Sequence[str], reading: Mapping[str, Any]
) -> ColumnNames:
    """`reading` holds the keywords of `read_labelled`."""
    if array_path(path):
        return {}
    options = dict(reading)
    request = Request.of(inputs, (*target, *(options.pop("keep") or ())), options.pop("columns"))
    table = next(iter(open_tables(table_paths(path), request, CsvOptions(**options))))
    return _names(table.binding)


def _names(binding: Binding) -> ColumnNames:
    return {info.name: [binding.names[position] for position in positions] for info, positions in binding.inputs}
