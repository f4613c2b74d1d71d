"""`onnxloom explain`."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

from onnxloom.cli.data_options import Columns, Decimal, EmptyRows, Encoding, Header, Keep, Na, Separator
from onnxloom.cli.progress import row_progress
from onnxloom.cli.reports import ModelPath
from onnxloom.cli.result_options import EscapeFormulas, MaxRejected, Rejects
from onnxloom.errors import OnnxLoomError, quoted

_DATA = "CSV, TSV or Parquet files, folders or globs; or one .npy, .npz or test_data_set folder."
_BACKGROUND = "The rows to compare with, such as the training data. They may have other columns too."
_OUTPUT = "A .csv, .tsv or .parquet file. By default CSV is printed."
_HTML = "Also write a page with what matters overall, and a waterfall for each of the first rows."
_DIRECTION = "Keep only the reasons that raise the prediction, or those that lower it."
_OF = "The class or target to give reasons for. By default each row's likeliest class, or the first target."
_SAMPLES = "Orders of the columns to draw, for a model that is no forest and not linear."


def command(
    model: ModelPath,
    data: Annotated[list[str], typer.Argument(metavar="DATA", help=_DATA)],
    background: Annotated[str, typer.Option(metavar="DATA", help=_BACKGROUND)],
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help=_OUTPUT)] = None,
    keep: Keep = None,
    columns: Columns = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Reasons for each row.")] = 4,
    direction: Annotated[Literal["both", "up", "down"], typer.Option(help=_DIRECTION)] = "both",
    of: Annotated[str | None, typer.Option(metavar="CLASS", help=_OF)] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help=_HTML)] = None,
    html_rows: Annotated[int, typer.Option(min=1, metavar="N", help="Rows that the page can show.")] = 1000,
    background_rows: Annotated[int, typer.Option(min=1, metavar="N", help="Of more, so many are drawn.")] = 1000,
    model_output: Annotated[str | None, typer.Option(metavar="NAME", help="The model's output to explain.")] = None,
    samples: Annotated[int | None, typer.Option(min=8, metavar="N", help=_SAMPLES)] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For all that is drawn at random.")] = 0,
    encoding: Encoding = "utf-8",
    separator: Separator = None,
    decimal: Decimal = None,
    header: Header = None,
    na: Na = None,
    empty_rows: EmptyRows = False,
    rejects: Rejects = None,
    max_rejected: MaxRejected = 0.5,
    escape_formulas: EscapeFormulas = True,
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default, every core.")] = None,
) -> None:
    """Give the reasons for each prediction, as Shapley values of the table's own columns.

    A contribution is how far a column moves the row's prediction from the mean prediction of the background.

    \b
    Examples:
      onnxloom explain model.onnx rows.csv --background train.csv --keep id
      onnxloom explain model.onnx rows.csv --background train.csv --direction up -o reasons.csv --html reasons.html
    """
    import pyarrow

    from onnxloom.explanation.job import ExplanationJob
    from onnxloom.explanation.page import Page
    from onnxloom.files import replacing
    from onnxloom.runtime.session import InferenceSession
    from onnxloom.tables.reading.csv_layout import CsvOptions
    from onnxloom.tables.writing.sinks import Destination

    if threads:
        pyarrow.set_cpu_count(threads)
    if output is not None and output.suffix.lower() in (".npy", ".npz"):
        raise typer.BadParameter("Reasons are a table. End the file's name in .csv, .tsv or .parquet.")
    options = CsvOptions(encoding, separator, decimal, header, na, empty_rows)
    destination = Destination(None if output == Path("-") else output, escape_formulas, rejects, max_rejected)
    session = InferenceSession(model, threads=threads, zipmap=False)
    page = Page(model.name, html_rows, of, "--html-rows {}") if html else None
    settings = background_rows, model_output, samples, seed, top, direction, of
    job = ExplanationJob(session, data, background, options, destination, page, keep, columns, *settings)
    _check_nothing_is_lost([model, *job.paths()], [path for path in (destination.path, html, rejects) if path])
    # The page's file is opened first, so that a bad path costs no time.
    with replacing(html) if html else nullcontext() as temporary:
        with row_progress(wanted=destination.path is not None or not sys.stdout.isatty()) as progress:
            explainer = job.run(progress)
        if page and temporary:
            temporary.write_bytes(page.html().encode())
    cause = f", because {explainer.why_not_exact}" if explainer.why_not_exact else ""
    typer.echo(
        f"Explained {quoted(explainer.output)}. Scale: {explainer.scale}. Method: {explainer.method}{cause}.", err=True
    )


def _check_nothing_is_lost(read: Sequence[Path], written: Sequence[Path]) -> None:
    for number, target in enumerate(written):
        for path in (*read, *written[:number]):
            if path.resolve().is_relative_to(target.resolve()):
                raise OnnxLoomError(f"Writing {quoted(target)} would replace {quoted(path)}. Write it somewhere else.")
