"""`onnxloom run`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from onnxloom.cli.data_options import Columns, Decimal, EmptyRows, Encoding, Header, Keep, Na, Separator, split_names
from onnxloom.cli.progress import row_progress
from onnxloom.cli.reports import MatmulPrecision
from onnxloom.cli.result_options import EscapeFormulas, MaxRejected, Rejects

_DATA = "CSV, TSV or Parquet files, folders or globs; or one .npy, .npz or test_data_set folder."
_OUTPUT = "A .csv, .tsv, .parquet, .npy or .npz file, or a folder of Parquet parts. By default CSV is printed."
_OUTPUTS = "The values to compute, which may be inner ones. By default the model's outputs."
_STRICT = "Fail, and write no result, where there would be a warning about the data."


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    data: Annotated[list[str], typer.Argument(metavar="DATA", help=_DATA)],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help=_OUTPUT)] = None,
    keep: Keep = None,
    columns: Columns = None,
    outputs: Annotated[list[str] | None, typer.Option(metavar="NAMES", callback=split_names, help=_OUTPUTS)] = None,
    prefix: Annotated[str, typer.Option(metavar="TEXT", help="Text to put before the name of each result.")] = "",
    encoding: Encoding = "utf-8",
    separator: Separator = None,
    decimal: Decimal = None,
    header: Header = None,
    na: Na = None,
    empty_rows: EmptyRows = False,
    rejects: Rejects = None,
    max_rejected: MaxRejected = 0.5,
    escape_formulas: EscapeFormulas = True,
    strict: Annotated[bool, typer.Option("--strict", help=_STRICT)] = False,
    engine: Annotated[Literal["compiled", "numpy"], typer.Option(help="How the model runs.")] = "compiled",
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default, every core.")] = None,
    batch_rows: Annotated[int | None, typer.Option(min=1, metavar="N", help="Rows that run at a time.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Score Parquet on a Dask cluster.")] = None,
    matmul_precision: MatmulPrecision = "highest",
) -> None:
    """Score a table of any size, or run a model on arrays.

    Columns go to the model's inputs by name. A matrix input whose columns the model does not name takes them in
    order, less those that --keep copies to the result.

    \b
    Examples:
      onnxloom run model.onnx data.csv --keep id
      onnxloom run model.onnx 'days/*.parquet' -o scores.parquet
      onnxloom run model.onnx loans.csv --na -999 --rejects bad.csv -o scores.csv
      onnxloom run model.onnx images.npy -o results.npz
    """
    import pyarrow

    from onnxloom.runtime.session import InferenceSession
    from onnxloom.tables.job import ScoringJob
    from onnxloom.tables.reading.csv_layout import CsvOptions
    from onnxloom.tables.writing.sinks import Destination

    if threads:
        pyarrow.set_cpu_count(threads)
    options = CsvOptions(encoding, separator, decimal, header, na, empty_rows)
    destination = Destination(None if output == Path("-") else output, escape_formulas, rejects, max_rejected)
    # A cluster already runs a task on each core.
    session = InferenceSession(
        model,
        engine=engine,
        threads=threads or (1 if scheduler else None),
        zipmap=False,
        matmul_precision=matmul_precision,
    )
    job = ScoringJob(session, data, options, destination, keep, columns, outputs, prefix, batch_rows, scheduler)
    with row_progress(wanted=destination.path is not None or not sys.stdout.isatty()) as progress:
        if strict:
            job.run_strictly(progress)
        else:
            job.run(progress)
