"""What a shipped model knows of the table that it scores. It is JSON, for Python and JavaScript alike."""

from typing import TypedDict


class Column(TypedDict, total=False):
    """One with `categories` is fed as the place of its value among them. `known` has those of an encoder in the model.

    `gap` is what a gap is fed as in an input of text. A `date` is fed as the seconds since 1970. One that is
    `gapless` takes no gap, and a `finite` one no infinity.
    """

    name: str
    categories: list[str | float]
    known: list[str | float]
    gap: str
    date: bool
    gapless: bool
    finite: bool


class TableInput(TypedDict):
    """`row_shape` has None for an open size. `columns` is empty if the model knows nothing of any."""

    name: str
    type: str
    row_shape: list[int | None]
    columns: list[Column]


class TableOutput(TypedDict):
    """`labels` name its columns, if their number fits."""

    name: str
    labels: list[str | int]


class Layout(TypedDict):
    """`refusal` says why the model takes no table, if it takes none. `fixed_rows` is its one size of batch, or 0."""

    inputs: list[TableInput]
    outputs: list[TableOutput]
    fixed_rows: int
    refusal: str
