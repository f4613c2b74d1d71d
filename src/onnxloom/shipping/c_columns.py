"""A model's named columns, as lines of its C header and as the constants that `c/columns.c` reads."""

from collections.abc import Iterator
from typing import NamedTuple

from onnxloom.executable.layout import Column, TableInput
from onnxloom.shipping.c_tables import Tables, braces, c_string
from onnxloom.shipping.cargo import Cargo
from onnxloom.shipping.columns import layout_of

_MOST_SHOWN = 8


class _PlacedColumn(NamedTuple):
    """It is element `element` of a row of the input at `position`."""

    column: Column
    info: TableInput
    position: int
    element: int


def _named_columns(cargo: Cargo) -> Iterator[_PlacedColumn]:
    names = [arg.name for arg in cargo.signature.inputs]
    for info in layout_of(cargo.model)["inputs"]:
        for element, column in enumerate(info["columns"]):
            if "name" in column:
                yield _PlacedColumn(column, info, names.index(info["name"]), element)


def column_lines(cargo: Cargo) -> list[str]:
    lines = []
    for number, (column, _, position, element) in enumerate(_named_columns(cargo)):
        line = f" * column {number}: {c_string(column['name'])}, element {element} of a row of inputs[{position}]"
        if categories := column.get("categories"):
            shown = [c_string(item) if isinstance(item, str) else f"{item:.15g}" for item in categories[:_MOST_SHOWN]]
            more = ", ..." if len(categories) > _MOST_SHOWN else ""
            line += f", fed as the place of its value among {', '.join(shown)}{more}"
        if column.get("date"):
            line += ", a date as the seconds since 1970"
        if column.get("gapless"):
            line += ", with no gaps"
        lines.append(line)
    return lines


def column_tables(cargo: Cargo) -> list[str]:
    tables = Tables("column_table")
    entries = []
    for column, info, position, element in _named_columns(cargo):
        fields = [
            c_string(column["name"]),
            position,
            element,
            len(info["columns"]),
            f"CONSTANT({info['type'].upper()})",
        ]
        if info["type"] == "string":
            fields.append(f".gap = {c_string(column.get('gap', ''))}")
        elif (categories := column.get("categories")) is not None:
            numbers = [_c_double(item) for item in categories if not isinstance(item, str)]
            listed = (
                f".numbers = {tables.array('double', numbers)}" if numbers else f".texts = {tables.strings(categories)}"
            )
            fields += [len(categories), listed]
        fields += [f".{flag} = 1" for flag in ("gapless", "finite") if column.get(flag)]
        entries.append(braces(fields))
    columns = tables.array("NAMED(column)", entries)
    return ["#include <math.h>", *tables.lines, f"#define COLUMNS {columns}"]


def _c_double(number: float) -> str:
    return number.hex().replace("inf", "INFINITY").replace("nan", "NAN")
