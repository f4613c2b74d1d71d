"""`onnxloom profile`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from onnxloom.cli.overwrites import check_outputs
from onnxloom.cli.reports import (
    AllRows,
    AsJson,
    DataArgument,
    HtmlPath,
    MatmulPrecision,
    ModelPath,
    print_report,
    takes_data,
    write_html,
)

_CHROME = "Also write a timeline for chrome://tracing or Perfetto."


@takes_data
def command(
    model: ModelPath,
    data: DataArgument,
    engine: Annotated[Literal["compiled", "numpy"], typer.Option(help="How the model runs.")] = "compiled",
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default, every core.")] = None,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="Runs to average, after one to warm up.")] = 3,
    chrome_trace: Annotated[Path | None, typer.Option(metavar="FILE", help=_CHROME)] = None,
    html: HtmlPath = None,
    as_json: AsJson = False,
    all_rows: AllRows = False,
    matmul_precision: MatmulPrecision = "highest",
) -> None:
    """Print the time and bytes of each node and operator, what was fused, and which kernel ran.

    \b
    Examples:
      onnxloom profile model.onnx data.csv
      onnxloom profile model.onnx feeds.npz --chrome-trace timeline.json
    """
    check_outputs(chrome_trace, html)
    from onnxloom.runtime.session import InferenceSession
    from onnxloom.tables.sessions import parts_of

    session = InferenceSession(model, engine=engine, threads=threads, matmul_precision=matmul_precision)
    profile = session.profile(data.feeds_for(parts_of(session).model), runs=runs)
    if chrome_trace:
        profile.save_chrome_trace(chrome_trace)
    write_html(html, model, profile=profile)
    print_report(profile, as_json, all_rows)
