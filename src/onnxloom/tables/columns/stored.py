"""The column names and category codes that a model keeps in its metadata."""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import onnx

from onnxloom.errors import ModelError, quoted, sentence
from onnxloom.graph.model import Model, ValueInfo

Category: TypeAlias = str | int | float
METADATA_KEY = "onnxloom.columns"
# Apart from the names, which a model that was fitted on an array lacks.
REFUSED_KEY = "onnxloom.refused"


@dataclass(frozen=True)
class StoredColumn:
    """A column with `categories` is fed as the position of its value among them, and as NaN if it has none.

    One that `is_date` is fed as the seconds since 1970.
    """

    name: str
    categories: tuple[Category, ...] | None = None
    is_date: bool = False

    @cached_property
    def codes(self) -> dict[Category, int]:
        return {category: code for code, category in enumerate(self.categories or ())}

    @cached_property
    def is_text(self) -> bool:
        return any(isinstance(category, str) for category in self.categories or ())


class Refused(NamedTuple):
    """The places of an input's columns that take no such cell."""

    gap: frozenset[int] = frozenset()
    infinity: frozenset[int] = frozenset()


_NOTHING = Refused()


@dataclass(frozen=True, slots=True)
class NamedInput(ValueInfo):
    """An input whose columns the model names or describes."""

    columns: tuple[StoredColumn, ...] = ()
    refused: Refused = _NOTHING


@dataclass(frozen=True, slots=True)
class TextInput(NamedInput):
    """An input of text, with what a gap is fed as in each of its columns."""

    gap_texts: tuple[str, ...] = ()


def gap_texts(info: ValueInfo) -> tuple[str, ...]:
    return info.gap_texts if isinstance(info, TextInput) else ()


def stored_columns(info: ValueInfo) -> tuple[StoredColumn, ...]:
    return info.columns if isinstance(info, NamedInput) else ()


def refused_in(info: ValueInfo) -> Refused:
    return info.refused if isinstance(info, NamedInput) else _NOTHING


def named_inputs(model: Model) -> tuple[ValueInfo, ...]:
    """The graph's inputs, each with the columns that the metadata gives it."""
    entries = onnx.ModelProto.FromString(model.annotations).metadata_props

    def by_input(key: str, read: Callable[[Any], Any]) -> dict[str, Any]:
        text = next((entry.value for entry in entries if entry.key == key), "{}")
        try:
            return {name: read(value) for name, value in json.loads(text).items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ModelError(f"The model's metadata {quoted(key)} is damaged: {sentence(error)}") from None

    stored = by_input(METADATA_KEY, lambda columns: tuple(map(_column, columns)))
    refusals = by_input(REFUSED_KEY, _refused)

    def named(info: ValueInfo) -> ValueInfo:
        columns, refused = stored.get(info.name, ()), refusals.get(info.name, _NOTHING)
        return NamedInput(info.name, info.type, info.annotations, columns, refused) if columns or any(refused) else info

    return tuple(map(named, model.graph.inputs))


def store_columns(proto: onnx.ModelProto, columns: Mapping[str, Sequence[StoredColumn]]) -> None:
    """Writes the columns of each input into the metadata, in place of any earlier ones."""

    def entry(column: StoredColumn) -> dict[str, Any]:
        if column.is_date:
            return {"name": column.name, "date": True}
        return {"name": column.name} | ({} if column.categories is None else {"categories": column.categories})

    _store(proto, METADATA_KEY, {name: list(map(entry, listed)) for name, listed in columns.items()})


def store_refused(proto: onnx.ModelProto, refusals: Mapping[str, Refused]) -> None:
    def entry(refused: Refused) -> dict[str, list[int]]:
        return {kind: sorted(places) for kind, places in refused._asdict().items() if places}

    if entries := {name: entry(refused) for name, refused in refusals.items() if any(refused)}:
        _store(proto, REFUSED_KEY, entries)


def _store(proto: onnx.ModelProto, key: str, value: Any) -> None:
    others = {entry.key: entry.value for entry in proto.metadata_props}
    onnx.helper.set_model_props(proto, others | {key: json.dumps(value, ensure_ascii=False)})


def _refused(entry: Mapping[str, Any]) -> Refused:
    return Refused(*(frozenset(map(operator.index, entry.get(kind, ()))) for kind in Refused._fields))


def _column(entry: Mapping[str, Any]) -> StoredColumn:
    name, categories = entry["name"], entry.get("categories")
    if not isinstance(name, str):
        raise TypeError(f"the name {quoted(name)} is not text")
    if categories is None:
        return StoredColumn(name, is_date=entry.get("date") is True)
    kinds = set(map(type, categories))
    if not isinstance(categories, list) or not (kinds <= {str} or kinds <= {int, float, bool}):
        raise TypeError(f"the categories of {quoted(name)} are neither a list of texts nor one of numbers")
    return StoredColumn(name, tuple(categories))
