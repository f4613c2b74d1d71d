"""The options of the commands that write a table."""

from pathlib import Path
from typing import Annotated

import typer

Rejects = Annotated[
    Path | None,
    typer.Option(
        "--rejects", metavar="FILE", help="Write the rows that fail to this .csv or .parquet file, and go on."
    ),
]
MaxRejected = Annotated[
    float,
    typer.Option(
        "--max-rejected", min=0, max=1, metavar="SHARE", help="Fail if --rejects takes a larger share of the rows."
    ),
]
EscapeFormulas = Annotated[
    bool,
    typer.Option(
        "--escape-formulas/--no-escape-formulas",
        help="In CSV, put an apostrophe before text that a spreadsheet would run as a formula.",
    ),
]
