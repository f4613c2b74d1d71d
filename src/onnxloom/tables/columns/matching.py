"""Decides which columns of a table go to which input of a model."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from onnxloom.errors import FeedError, ModelError, listed, quoted
from onnxloom.executable.column_names import NUMBERED, NameIndex, are_numbered
from onnxloom.graph.model import ValueInfo
from onnxloom.tables.columns.stored import Refused, StoredColumn, refused_in, stored_columns
from onnxloom.values import STRING, MapType, OptionalType, TensorType

# One column's name, or several. pandas also names columns by numbers.
ColumnNames: TypeAlias = str | Iterable[object]
_MOST_LISTED = 60


@dataclass(frozen=True)
class Request:
    """What is wanted of a table: the model's inputs, the columns to pass through, and those the model may use.

    The `targets` of training are kept too, ahead of the others.
    """

    inputs: tuple[ValueInfo, ...]
    keep: tuple[str, ...] = ()
    columns: tuple[str, ...] | None = None
    targets: tuple[str, ...] = ()

    @classmethod
    def of(cls, inputs: Iterable[ValueInfo], keep: ColumnNames | None, columns: ColumnNames | None) -> "Request":
        tabular = tuple(map(_as_tabular, inputs))
        if not tabular:
            raise FeedError("The model has no inputs, so it cannot take a table.")
        return cls(tabular, column_names(keep) or (), column_names(columns))

    @property
    def header_names(self) -> tuple[str, ...]:
        """The names that a header is expected to hold."""
        # A lone input named like X says nothing of the table, and its name may well be the text of a cell.
        several = len(self.inputs) > 1
        unnamed = [info for info in self.inputs if not stored_columns(info)]
        by_name = [info.name for info in unnamed if several or (width_of(info) == 1 and len(info.name) > 1)]
        by_name += [column.name for info in self.inputs for column in stored_columns(info)]
        return (*self.targets, *self.keep, *(self.columns or by_name))


@dataclass(frozen=True)
class Binding:
    """A request met by one table. Columns are given by their positions in `names`.

    `in_order` names the input, if any, that takes several columns as they come, with nothing to check them against.
    """

    names: tuple[str, ...]
    inputs: tuple[tuple[ValueInfo, tuple[int, ...]], ...]
    kept: tuple[int, ...]
    in_order: str | None = None

    @cached_property
    def coded(self) -> dict[int, StoredColumn]:
        """The columns whose values are fed as the codes of their categories."""
        pairs = (pair for info, positions in self.inputs for pair in zip(positions, stored_columns(info), strict=False))
        return {position: column for position, column in pairs if column.categories is not None}

    @cached_property
    def dated(self) -> frozenset[int]:
        """The columns whose dates are fed as seconds."""
        pairs = (pair for info, positions in self.inputs for pair in zip(positions, stored_columns(info), strict=False))
        return frozenset(position for position, column in pairs if column.is_date)

    @cached_property
    def refused(self) -> Refused:
        """By the columns' positions. Not for those of lists, whose places in the input are not known here."""
        gapless, finite = set[int](), set[int]()
        for info, positions in self.inputs:
            if len(positions) == width_of(info):
                gapless.update(p for place, p in enumerate(positions) if place in refused_in(info).gap)
                finite.update(p for place, p in enumerate(positions) if place in refused_in(info).infinity)
        return Refused(frozenset(gapless), frozenset(finite))

    @cached_property
    def order_notice(self) -> str | None:
        names = [self.names[p] for info, positions in self.inputs if info.name == self.in_order for p in positions]
        if len(names) < 2 or are_numbered(names):
            return None
        return (
            f"The model does not name the columns of its input {quoted(self.in_order)}, so it takes them by position: "
            f"{listed(names)}. To vouch for that order, name them with `columns`."
        )

    @property
    def fed(self) -> list[int]:
        return list(dict.fromkeys(position for _, positions in self.inputs for position in positions))

    @property
    def used(self) -> list[int]:
        return sorted({*self.fed, *self.kept})


def row_shape(info: ValueInfo) -> tuple[int | None, ...]:
    """The sizes of one row of an input; None where the model leaves a size open."""
    if not isinstance(info.type, TensorType) or info.type.shape is None:
        return (None,)
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in info.type.shape[1:])


def width_of(info: ValueInfo) -> int | None:
    """How many columns an input takes, if the model says."""
    sizes = row_shape(info)
    return None if None in sizes else math.prod(filter(None, sizes))


def bind(request: Request, names: Sequence[str], lists: Collection[int] = (), spare: Collection[int] = ()) -> Binding:
    """`lists` are the columns whose cells are lists. `spare` columns, such as an index, are used only by name."""
    index = NameIndex(names)
    targets = [_position(index, name, "target") for name in request.targets]
    kept = tuple(dict.fromkeys([*targets, *(_position(index, name, "keep") for name in request.keep)]))
    if request.columns is None:
        offered = list(range(len(names)))
        in_order = [position for position in offered if position not in kept and position not in spare]
    else:
        offered = in_order = [_position(index, name, "columns") for name in request.columns]
    named = _by_stored_names(request, index, offered, in_order, lists)
    found = named | _by_name(request.inputs, named, index, set(offered), kept, lists)
    missing = [info for info in request.inputs if info.name not in found]
    unchecked = missing[0].name if missing and request.columns is None and _is_tensor(missing[0]) else None
    if len(request.inputs) == 1:
        if missing or (request.columns is not None and not named):
            found[request.inputs[0].name] = _all_of(request.inputs[0], in_order, names, lists)
    elif len(missing) == 1 and width_of(missing[0]) not in (1, None):
        taken = {position for positions in found.values() for position in positions}
        found[missing[0].name] = _all_of(missing[0], [p for p in in_order if p not in taken], names, lists)
    elif missing:
        dealt = _dealt_in_order(request.inputs, in_order) if request.columns is not None else {}
        if not dealt or any(dealt[name] != positions for name, positions in found.items()):
            raise FeedError(
                f"No column fits the input{'s' * (len(missing) > 1)} {listed(info.name for info in missing)}. "
                f"The columns are {listed((names[position] for position in offered), _MOST_LISTED) or 'none'}."
            )
        found = dealt
    return Binding(tuple(names), tuple((info, found[info.name]) for info in request.inputs), kept, unchecked)


def _is_tensor(info: ValueInfo) -> bool:
    return isinstance(info.type, TensorType)


def _by_stored_names(
    request: Request, index: NameIndex, offered: list[int], in_order: list[int], lists: Collection[int]
) -> dict[str, tuple[int, ...]]:
    """An input is left out if the table may fill it by position: through `columns`, or for want of a header."""
    found, allowed = {}, set(offered)
    for info in filter(stored_columns, request.inputs):
        wanted = [column.name for column in stored_columns(info)]
        # A column that bears exactly one of the names stands for no other.
        free = allowed.difference(position for name in wanted for position in index.exactly(name))
        fits = [
            [p for p in index.exactly(name) if p in allowed] or [p for p in index.fitting(name) if p in free]
            for name in wanted
        ]
        for name, positions in zip(wanted, fits, strict=True):
            if len(positions) > 1:
                rivals = listed(index.names[position] for position in positions)
                raise FeedError(f"More than one column fits the model's column {quoted(name)}: {rivals}.")
        taken = [position for positions in fits for position in positions]
        if len(set(taken)) == len(wanted):
            found[info.name] = tuple(taken)
            continue
        names = [index.names[position] for position in in_order]
        in_place = all(not positions or positions == in_order[n : n + 1] for n, positions in enumerate(fits))
        nameless = are_numbered(names) and NUMBERED.sub(r"\1", names[0]) in ("", "column_")
        one_list = not taken and any(position in lists for position in in_order)
        renamed = request.columns is not None and (in_place or len(request.inputs) > 1)
        if not (renamed or (nameless and in_place) or one_list):
            absent = [name for name, ps in zip(wanted, fits, strict=True) if not ps or taken.count(ps[0]) > 1]
            raise FeedError(
                f"The model takes the column{'s' * (len(absent) > 1)} {listed(absent)}, which the table lacks. Its "
                f"columns are {listed((index.names[p] for p in offered), _MOST_LISTED) or 'none'}. If they go by other "
                "names, give them in the model's order with `columns`."
            )
    return found


def column_names(names: ColumnNames | None) -> tuple[str, ...] | None:
    return None if names is None else (names,) if isinstance(names, str) else tuple(map(str, names))


def _as_tabular(info: ValueInfo) -> ValueInfo:
    inner = info.type.element if isinstance(info.type, OptionalType) else info.type
    tensor = isinstance(inner, TensorType) and inner.dtype is not None and inner.dtype.kind != "c" and inner.shape != ()
    if not (tensor or (isinstance(inner, MapType) and inner.key == STRING)):
        raise FeedError(f"The input {quoted(info.name)} is of type {info.type}, which a table's rows cannot fill.")
    if (count := len(stored_columns(info))) and (not tensor or width_of(info) not in (None, count)):
        raise ModelError(f"The model's metadata names {count} columns for the input {quoted(info.name)}, of {inner}.")
    return info if inner is info.type else replace(info, type=inner)


def _position(index: NameIndex, name: str, option: str) -> int:
    positions = index.exactly(name) or index.fitting(name)
    if not positions:
        known = listed(index.names, _MOST_LISTED) or "none"
        raise FeedError(f"There is no column {quoted(name)}, which `{option}` names. The columns are {known}.")
    if len(positions) > 1:
        rivals = listed(index.names[position] for position in positions)
        raise FeedError(f"More than one column fits {quoted(name)}, which `{option}` names: {rivals}.")
    return positions[0]


def _by_name(
    inputs: Sequence[ValueInfo],
    settled: Collection[str],
    index: NameIndex,
    offered: set[int],
    kept: Collection[int],
    lists: Collection[int],
) -> dict[str, tuple[int, ...]]:
    input_names = {info.name for info in inputs}
    owners: dict[int, str] = {}

    def only_fit(name: str, among: Collection[int]) -> int | None:
        # A column that bears exactly another input's name is that input's.
        fits = [p for p in index.fitting(name) if p in among and index.names[p] not in input_names - {name}]
        fits = [position for position in fits if position not in kept] or fits
        if len(fits) > 1:
            raise FeedError(
                f"More than one column fits the input {quoted(name)}: {listed(index.names[p] for p in fits)}. "
                "Drop or rename the others, or name the columns to use with `columns`."
            )
        if fits and owners.setdefault(fits[0], name) != name:
            rivals = listed([owners[fits[0]], name])
            raise FeedError(f"The column {quoted(index.names[fits[0]])} fits more than one input: {rivals}.")
        return fits[0] if fits else None

    found: dict[str, tuple[int, ...]] = {}
    for info in (info for info in inputs if info.name not in settled):
        width, several = width_of(info), len(inputs) > 1
        whole = offered if width == 1 or (several and width is None) else offered.intersection(lists)
        if (position := only_fit(info.name, whole)) is not None:
            found[info.name] = (position,)
        elif width and (several or width > 1) and width <= len(offered):
            parts = [only_fit(f"{info.name}_{part}", offered) for part in range(width)]
            if None not in parts:
                found[info.name] = tuple(part for part in parts if part is not None)
    return found


def _all_of(info: ValueInfo, positions: list[int], names: Sequence[str], lists: Collection[int]) -> tuple[int, ...]:
    width, count = width_of(info), len(positions)
    step = math.prod(filter(None, row_shape(info)))
    fits = count == width if width else count > 0 and count % step == 0
    if fits or (count == 1 and positions[0] in lists):
        return tuple(positions)
    wanted = f"{width} column{'s' * (width != 1)}" if width else f"columns in groups of {step}"
    surplus = count > (width or count)
    advice = " Set the others aside with `keep`, or name the model's with `columns`." if surplus else ""
    found = f"{count}: {listed((names[position] for position in positions), _MOST_LISTED)}" if count else "none"
    raise FeedError(f"The input {quoted(info.name)} takes {wanted}, and the table offers {found}.{advice}")


def _dealt_in_order(inputs: Sequence[ValueInfo], positions: list[int]) -> dict[str, tuple[int, ...]]:
    widths = {info.name: width_of(info) or 1 for info in inputs}
    if sum(widths.values()) != len(positions):
        return {}
    remaining = iter(positions)
    return {name: tuple(next(remaining) for _ in range(width)) for name, width in widths.items()}
