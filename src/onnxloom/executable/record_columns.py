"""Decides which keys of some records go to which input of a shipped model. `shipping/js/keys.js` is its twin."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from onnxloom.errors import FeedError, listed, quoted
from onnxloom.executable.column_names import NameIndex, are_numbered
from onnxloom.executable.layout import TableInput
from onnxloom.executable.record_keys import Records, check_keys, keys_of


def keys_by_input(inputs: Sequence[TableInput], records: Records) -> list[list[Any]]:
    keys = keys_of(records)
    index = NameIndex([*map(str, keys)])
    wanted = [_names_of(info) for info in inputs]
    # A key that bears exactly one of the model's names stands for no other.
    exact = {position for names in wanted for name in names for position in index.exactly(name)}

    def found(names: Sequence[str]) -> list[int | None]:
        fits = [index.exactly(name) or [p for p in index.fitting(name) if p not in exact] for name in names]
        for name, positions in zip(names, fits, strict=True):
            if len(positions) > 1:
                raise FeedError(f"More than one column fits {quoted(name)}: {listed(keys[p] for p in positions)}.")
        return [positions[0] if positions else None for positions in fits]

    chosen = [found(names) for names in wanted]
    for number, info in enumerate(inputs):
        if None in chosen[number] and not _is_named(info):
            chosen[number] = found([f"{info['name']}_{part}" for part in range(_width_of(info) or 1)])
    missing = [number for number, positions in enumerate(chosen) if None in positions]
    if len(missing) == 1 and _may_go_in_order(inputs[missing[0]], len(inputs)):
        taken = {position for number, positions in enumerate(chosen) if number != missing[0] for position in positions}
        rest = [position for position in range(len(keys)) if position not in taken]
        _check_in_order(inputs[missing[0]], [index.names[position] for position in rest])
        chosen[missing.pop()] = [*rest]
    if missing:
        absent = (name for n in missing for name, p in zip(wanted[n], found(wanted[n]), strict=True) if p is None)
        raise FeedError(
            f"The model takes {listed(absent)}, which the records lack. They have {listed(keys) or 'no keys'}."
        )
    used = [position for positions in chosen for position in positions if position is not None]
    if shared := [keys[p] for p in set(used).difference(exact) if used.count(p) > 1]:
        raise FeedError(f"The column {quoted(shared[0])} fits more than one of the model's.")
    check_keys(records, keys, used)
    return [[keys[position] for position in positions if position is not None] for positions in chosen]


def _is_named(info: TableInput) -> bool:
    return bool(info["columns"]) and "name" in info["columns"][0]


def _names_of(info: TableInput) -> list[str]:
    """An input whose columns have no names may get a list under its own."""
    return [column["name"] for column in info["columns"]] if _is_named(info) else [info["name"]]


def _width_of(info: TableInput) -> int:
    """0 if it is open."""
    return math.prod(size or 0 for size in info["row_shape"])


def _may_go_in_order(info: TableInput, n_inputs: int) -> bool:
    return not _is_named(info) or (n_inputs == 1 and _names_of(info) == [info["name"]])


def _check_in_order(info: TableInput, names: Sequence[str]) -> None:
    if not names or (len(names) > 1 and _width_of(info) not in (0, len(names))):
        wanted = _width_of(info) or "some"
        raise FeedError(
            f"The input {quoted(info['name'])} takes {wanted} columns, and gets {len(names)}: {listed(names)}."
        )
    if len(names) > 1 and not are_numbered(names):
        message = (
            f"The model does not name the columns of its input {quoted(info['name'])}, so it takes them by position"
        )
        warnings.warn(f"{message}: {listed(names)}.", stacklevel=1)
