"""Tables as feeds, read as they are for scoring and with the same notices."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxloom.graph.model import Model, ValueInfo
from onnxloom.tables.columns.categories import Known, known_categories
from onnxloom.tables.columns.matching import ColumnNames, Request, width_of
from onnxloom.tables.columns.notices import Notices
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.columns.stored import stored_columns
from onnxloom.tables.feeds import required_inputs
from onnxloom.tables.reading.frames import frame_of
from onnxloom.values import TensorType, Value


class TableReader:
    """Gathers the `notices` of the tables that it reads, and their `names` for the columns of each input."""

    def __init__(self, inputs: Sequence[ValueInfo], known: Known, columns: ColumnNames | None) -> None:
        self.inputs, self._known, self._columns = inputs, known, columns
        self.notices = Notices()
        self.names: dict[str, list[str]] = {}

    def feeds(self, table: Any) -> dict[str, Value]:
        rows = frame_of(table).rows(Request.of(self.inputs, (), self._columns))
        feeds = rows.feeds()
        self.look_at(rows)
        return feeds

    def look_at(self, rows: Rows) -> None:
        self.notices.look_at(rows, self._known)
        for info, positions in rows.binding.inputs:
            self.names.setdefault(info.name, [rows.binding.names[position] for position in positions])


class TableInputs:
    """Some inputs of a model, with the names and the categories that it knows for their columns."""

    def __init__(self, model: Model, inputs: Sequence[ValueInfo], columns: ColumnNames | None) -> None:
        named = {info.name: info for info in required_inputs(model)}
        self.inputs = tuple(named.get(info.name, info) for info in inputs)
        self._known, self._columns = known_categories(model.graph, self.inputs), columns

    @property
    def go_by_name(self) -> bool:
        """Whether the order of a table's columns is of no account."""
        several = len(self.inputs) > 1
        named = (stored_columns(info) or (several and width_of(info) == 1) for info in self.inputs)
        return self._columns is not None or all(named)

    def reader(self) -> TableReader:
        return TableReader(self.inputs, self._known, self._columns)


def is_table(data: Any, inputs: Sequence[ValueInfo]) -> bool:
    """A data frame, a list of records, or a dict of the columns that the model names."""
    if isinstance(data, Mapping):
        return any(stored_columns(info) and info.name not in data for info in inputs)
    if isinstance(data, list | tuple):
        # The rows of a map input are dicts too.
        takes_tensors = all(isinstance(info.type, TensorType) for info in inputs)
        return takes_tensors and bool(data) and isinstance(data[0], Mapping)
    return hasattr(data, "columns")
