"""`onnxloom precision`."""

from typing import Annotated

import typer

from onnxloom.cli.overwrites import check_outputs
from onnxloom.cli.reports import (
    AllRows,
    AsJson,
    DataArgument,
    HtmlPath,
    ModelPath,
    print_report,
    takes_data,
    write_html,
)

_TOLERANCE = "How far rounding may move an output, relative to its size."


@takes_data
def command(
    model: ModelPath,
    data: DataArgument,
    tolerance: Annotated[float, typer.Option(min=0, metavar="X", help=_TOLERANCE)] = 1e-4,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 if any row is found.")] = False,
    html: HtmlPath = None,
    as_json: AsJson = False,
    all_rows: AllRows = False,
) -> None:
    """Find the rows whose result depends on float32 rounding, and say why. Rows count from 0.

    \b
    Examples:
      onnxloom precision model.onnx data.csv
      onnxloom precision model.onnx data.npy --html report.html
    """
    check_outputs(html)
    from onnxloom.graph.load import load_model
    from onnxloom.inspection.precision.study import check_precision
    from onnxloom.passes.editing import widened

    loaded = load_model(model)
    # Read for float64 inputs, the data keeps the digits that float32 would lose.
    report = check_precision(loaded, data.read(widened(loaded)), tolerance=tolerance)
    write_html(html, model, precision=report)
    print_report(report, as_json, all_rows)
    if strict and not report.ok:
        raise typer.Exit(1)
