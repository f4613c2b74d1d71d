"""The options that say how a data file is read, for every command that takes one."""

import csv
from typing import Annotated, Any

import typer

from onnxloom.errors import FeedError


def split_names(values: list[str] | None) -> list[str] | None:
    return [name.strip() for row in csv.reader(values or (), skipinitialspace=True) for name in row] or None


def _csv_option(parameter: typer.CallbackParam, value: str | None) -> str | None:
    """A value that suits no file is wrong usage."""
    if value == parameter.default:
        return value
    from onnxloom.tables.reading.csv_layout import CsvOptions

    value = "\t" if value in ("tab", "\\t") else value
    option: dict[str, Any] = {str(parameter.name): value}
    try:
        CsvOptions(**option)
    except FeedError as error:
        raise typer.BadParameter(str(error)) from None
    return value


DATA_HELP = "A .csv, .tsv, .parquet, .npy or .npz file, or a test_data_set folder."

Keep = Annotated[
    list[str] | None,
    typer.Option(
        "--keep",
        metavar="NAMES",
        callback=split_names,
        help="Columns to set aside from a matrix input, such as an id. Separate names by commas, or repeat.",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--columns", metavar="NAMES", callback=split_names, help="The columns that the model takes, in its order."
    ),
]
Encoding = Annotated[
    str,
    typer.Option(
        "--encoding", metavar="NAME", callback=_csv_option, help="The encoding of a CSV file, such as cp1252."
    ),
]
Separator = Annotated[
    str | None,
    typer.Option("--separator", metavar="CHAR", callback=_csv_option, help="The CSV separator, if it is misjudged."),
]
Decimal = Annotated[
    str | None, typer.Option("--decimal", metavar="MARK", callback=_csv_option, help="The decimal mark: '.' or ','.")
]
Na = Annotated[
    list[str] | None,
    typer.Option(
        "--na", metavar="MARK", help="A cell that stands for a missing value, such as NA or -999. May repeat."
    ),
]
Header = Annotated[
    bool | None, typer.Option("--header/--no-header", help="Whether the CSV file has a header, if that is misjudged.")
]
EmptyRows = Annotated[
    bool, typer.Option("--empty-rows", help="Take a CSV row with no cell filled as a row of missing values.")
]
