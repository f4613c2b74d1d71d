"""Takes rows in any form, and names the columns among which a prediction is shared out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from onnxloom.errors import FeedError, ModelError, listed, quoted
from onnxloom.executable.feeds import checked_feeds
from onnxloom.explanation.running import Feeds
from onnxloom.graph.model import ML, Model, Node, ValueInfo
from onnxloom.kernels.ml.maps import dict_vectorizer, vocabulary_of
from onnxloom.tables.batches import count_rows, with_open_rows
from onnxloom.tables.columns.categories import known_categories
from onnxloom.tables.columns.cells import is_list, is_text, plain
from onnxloom.tables.columns.matching import ColumnNames, Request, column_names
from onnxloom.tables.columns.notices import Notices
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.columns.stored import stored_columns
from onnxloom.tables.feeds import required_inputs
from onnxloom.tables.reading.frames import Frame, frame_of, is_instance
from onnxloom.tables.writing.results import widened
from onnxloom.values import MapType, Tensor, TensorType, Value, is_float


@dataclass(frozen=True)
class Batch:
    """Rows as the model takes them. `names` are those of a table's columns, where it has one for the feature.

    `cells` gives a feature's values as the user wrote them. Of a table in memory, `frame` has the `kept` columns.
    """

    feeds: Feeds
    names: Mapping[int, str]
    cells: Callable[[int], pa.Array]
    frame: Frame | None = None
    kept: tuple[int, ...] = ()

    def detached(self, n_features: int) -> "Batch":
        """The same, but holding nothing of the user's table beyond the features and the kept columns."""
        # A slice of an Arrow array would bring the other rows with it.
        rows = np.arange(count_rows(self.feeds))
        cells = [self.cells(feature).take(rows) for feature in range(n_features)]
        frame = self.frame and self.frame.narrowed(self.kept, len(rows))
        return Batch(self.feeds, self.names, cells.__getitem__, frame, tuple(range(len(self.kept))))


class Columns:
    """`model` is the given one, but with a matrix for each input of dicts."""

    def __init__(self, model: Model) -> None:
        self.inputs = Request.of(required_inputs(model), None, None).inputs
        self._categories = known_categories(model.graph, self.inputs)
        self._vectorizers: dict[str, tuple[Node, list[str]]] = {}
        self.model = model
        for info in self.inputs:
            if isinstance(info.type, MapType):
                self._open_map(info)
        self.players: dict[str, Tensor] = {}
        self.names: list[str] = []

    def _open_map(self, info: ValueInfo) -> None:
        graph, name = self.model.graph, info.name
        readers = [node for node in graph.nodes if name in node.reads]
        if len(readers) != 1 or not (node := readers[0]).is_op("DictVectorizer", domain=ML):
            raise ModelError(f"The input {quoted(name)} is a map, whose columns only a DictVectorizer can name.")
        keys = vocabulary_of(node).tolist()
        self._vectorizers[name] = node, keys
        assert isinstance(info.type, MapType) and isinstance(info.type.value, TensorType)
        matrix = ValueInfo(name, TensorType(info.type.value.dtype, (None, len(keys))))
        passing = replace(node, op_type="Identity", domain="", attributes={}, version=1, double_outputs=False)
        nodes = tuple(passing if other is node else other for other in graph.nodes)
        inputs = tuple(matrix if other.name == name else other for other in graph.inputs)
        self.model = replace(self.model, graph=replace(graph, nodes=nodes, inputs=inputs))

    def batch(self, data: Any, keep: ColumnNames | None, columns: ColumnNames | None, like: Sequence[str]) -> Batch:
        """A table is bound as `score` binds it, but a matrix takes the columns `like`, which are the background's."""
        if (given := self._as_feeds(data)) is not None:
            if keep:
                raise FeedError("The rows are arrays, so they have no columns for `keep` to name.")
            return self.from_feeds(given)
        frame, notices = frame_of(data), Notices()
        if columns is None and self.takes_by_position and not is_nameless(frame.names):
            columns = self._same_columns(frame, like)
        rows = frame.rows(Request(self.inputs, column_names(keep) or (), column_names(columns)))
        batch = self.from_rows(rows, notices)
        notices.warn()
        return replace(batch, frame=frame, kept=rows.binding.kept)

    @property
    def takes_by_position(self) -> bool:
        only, *others = self.inputs
        return not others and not stored_columns(only) and not self._vectorizers

    def _same_columns(self, frame: Frame, names: Sequence[str]) -> Sequence[str] | None:
        if is_nameless(names):
            return None
        if absent := [name for name in names if name not in frame.names]:
            raise FeedError(
                f"The background has the column{'s' * (len(absent) > 1)} {listed(absent)}, which the rows lack. "
                f"Theirs are {listed(frame.names, 60)}. If they go by other names, give those with `columns`."
            )
        return names

    def _as_feeds(self, data: Any) -> Mapping[str, Value] | None:
        """None for a table."""
        if isinstance(data, Mapping):
            named = data.keys() == {info.name for info in self.inputs}
            return data if named and all(_is_feed(info, data[info.name]) for info in self.inputs) else None
        is_sequence = isinstance(data, list | tuple) and not (data and isinstance(data[0], Mapping))
        if is_instance(data, "pandas", "Series"):
            raise FeedError("A Series is not a table. For one row, write `frame.iloc[[i]]`.")
        if not (is_sequence or isinstance(data, np.ndarray) or hasattr(data, "toarray")):
            return None
        if len(self.inputs) > 1:
            names = listed(info.name for info in self.inputs)
            raise FeedError(
                f"The model has the inputs {names}, so it takes a table or a dict of arrays, not one array."
            )
        return {self.inputs[0].name: data}

    def from_rows(self, rows: Rows, notices: Notices) -> Batch:
        batch = self.from_feeds(rows.feeds())
        notices.look_at(rows, self._categories)
        own: dict[int, int] = {}
        for info, positions in rows.binding.inputs:
            players = self.players[info.name].reshape(-1).tolist()
            if info.name not in self._vectorizers and not is_list(rows.columns[positions[0]].type):
                own |= zip(players, positions, strict=False)
        cells = partial(_table_cells, rows, own, batch.cells)
        return Batch(batch.feeds, {player: rows.binding.names[position] for player, position in own.items()}, cells)

    def from_feeds(self, given: Mapping[str, Value]) -> Batch:
        """The first feeds, which are the background's, settle the columns."""
        checked = checked_feeds([with_open_rows(info) for info in self.inputs], given)
        feeds = {info.name: self._tensor(info, value) for info, value in zip(self.inputs, checked, strict=True)}
        if len(counts := {len(value) for value in feeds.values()}) > 1:
            raise FeedError(f"The inputs differ in their number of rows: {', '.join(map(str, sorted(counts)))}.")
        if not self.players:
            self._settle(feeds)
        for name, value in feeds.items():
            if (shape := self.players[name].shape[1:]) != value.shape[1:] and len(value):
                found = f"{list(value.shape[1:])} here and {list(shape)} in the background"
                raise FeedError(f"A row of the input {quoted(name)} has the shape {found}.")
        return Batch(feeds, {}, partial(_feed_cells, self.inputs, self.players, self._vectorizers, feeds))

    def _tensor(self, info: ValueInfo, value: Value) -> Tensor:
        if info.name in self._vectorizers:
            dtype = self.model.graph.declared_types[info.name].dtype  # type: ignore[union-attr]
            return dict_vectorizer(node=self._vectorizers[info.name][0])(value).astype(dtype)
        if not isinstance(value, np.ndarray) or not value.ndim:
            raise FeedError(f"The input {quoted(info.name)} needs an array with a row for each prediction.")
        # An explanation reads its rows' values later, and an explainer its background's.
        return value.copy()

    def _settle(self, feeds: Feeds) -> None:
        if not count_rows(feeds) or not all(value.size for value in feeds.values()):
            raise FeedError("It is empty. Give some rows to compare with, such as 100 of the training rows.")
        for info in self.inputs:
            shape = (1, *feeds[info.name].shape[1:])
            if info.name in self._vectorizers:
                # scikit-learn's keys for the categories of a column are `column=category`.
                owners = [str(key).partition("=")[0] for key in self._vectorizers[info.name][1]]
                numbers = {name: number for number, name in enumerate(dict.fromkeys(owners))}
                names, players = list(numbers), np.array([numbers[name] for name in owners])
            else:
                players = np.arange(math.prod(shape))
                numbered = [f"{info.name}_{number}" for number in players] if players.size > 1 else [info.name]
                names = [column.name for column in stored_columns(info)] or numbered
            self.players[info.name] = players.reshape(shape) + len(self.names)
            self.names += names


def _table_cells(rows: Rows, positions: Mapping[int, int], others: Callable[[int], pa.Array], player: int) -> pa.Array:
    if (position := positions.get(player)) is None:
        return others(player)
    cells = plain(rows.cells(position))
    kind = next(info.type for info, own in rows.binding.inputs if position in own)
    takes_floats = isinstance(kind, TensorType) and kind.dtype is not None and is_float(kind.dtype)
    if takes_floats and is_text(cells.type) and position not in {*rows.binding.coded, *rows.binding.dated}:
        # One odd cell makes a CSV file's numbers arrive as text, which must not change how they are shown.
        return pa.array(rows.cast(position, np.dtype(np.float64)), from_pandas=True)
    return cells


def _feed_cells(
    inputs: Sequence[ValueInfo],
    players: Mapping[str, Tensor],
    vectorizers: Mapping[str, tuple[Node, list[str]]],
    feeds: Feeds,
    player: int,
) -> pa.Array:
    info = next(info for info in inputs if player <= players[info.name].max())
    own = players[info.name].reshape(-1)
    places = np.flatnonzero(own == player)
    values = widened(feeds[info.name].reshape(count_rows(feeds), own.size)[:, places])
    if info.name in vectorizers and "=" in str((keys := vectorizers[info.name][1])[places[0]]):
        categories = pa.array([keys[place].partition("=")[2] for place in places])
        return categories.take(pa.array(values.argmax(axis=1), mask=~values.any(axis=1)))
    if stored_columns(info) and stored_columns(info)[places[0]].is_date:
        return pa.array((values[:, 0] * 1e6).round(), from_pandas=True).cast(pa.int64()).cast(pa.timestamp("us"))
    if stored_columns(info) and (coded := stored_columns(info)[places[0]].categories):
        known = np.isin(values[:, 0], np.arange(len(coded)))
        return pa.array(coded).take(pa.array(np.where(known, values[:, 0], 0).astype(np.int64), mask=~known))
    return pa.array(values[:, 0], from_pandas=True)


def is_nameless(names: Sequence[str]) -> bool:
    """Whether they are only what pandas or the CSV reader calls the columns of a table with no header."""
    return all(name.removeprefix("column_").isdecimal() for name in names)


def _is_feed(info: ValueInfo, value: object) -> bool:
    if not isinstance(info.type, TensorType):
        return True
    return hasattr(value, "toarray") or np.ndim(value) >= max(len(info.type.shape or ()), 1)  # type: ignore[arg-type]
