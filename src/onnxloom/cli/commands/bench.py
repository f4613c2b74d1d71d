"""`onnxloom bench`."""

from typing import Annotated

import typer

from onnxloom.cli.data_options import DATA_HELP, Columns, Decimal, Encoding, Header, Keep, Na, Separator
from onnxloom.cli.reports import AsJson, DataArgument, MatmulPrecision, ModelPath, print_report


def command(
    model: ModelPath,
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help=f"{DATA_HELP} Without it, data is made up.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default, every core.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many rows to make up.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="About how long to time each case.")] = 1.0,
    as_json: AsJson = False,
    keep: Keep = None,
    columns: Columns = None,
    encoding: Encoding = "utf-8",
    separator: Separator = None,
    decimal: Decimal = None,
    header: Header = None,
    na: Na = None,
    matmul_precision: MatmulPrecision = "highest",
) -> None:
    """Time a model on a batch and on single rows, beside onnxruntime if that is installed.

    \b
    Examples:
      onnxloom bench model.onnx
      onnxloom bench model.onnx data.csv --keep id --threads 1
      onnxloom bench network.onnx inputs.npz --matmul-precision high
    """
    from onnxloom.graph.load import load_model
    from onnxloom.inspection.bench import bench, made_up_feeds
    from onnxloom.tables.feeds import required_inputs

    if data is not None and rows is not None:
        raise typer.BadParameter("--rows sizes made-up data, so it cannot go with DATA.")
    loaded = load_model(model)
    if data is None:
        feeds = made_up_feeds(required_inputs(loaded.graph), rows)
    else:
        feeds = DataArgument(data, keep, columns, encoding, separator, decimal, header, na).feeds_for(loaded)
    print_report(bench(loaded, feeds, threads, seconds, matmul_precision), as_json, all_rows=True)
