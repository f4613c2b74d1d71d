"""`onnxloom compare`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxloom.cli.data_options import split_names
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

_ENGINES = (
    "Two of compiled, numpy and onnxruntime. By default compiled,onnxruntime. --other and --expected use the first."
)
_EXPECTED = "Saved answers: predictions or probabilities in a .npy or table, or a .npz or test_data_set folder."
_ANSWERS = "The outputs that --expected answers, if that is misjudged."


@takes_data
def command(
    model: ModelPath,
    data: DataArgument,
    other: Annotated[Path | None, typer.Option(metavar="MODEL", help="A second model to compare with.")] = None,
    engines: Annotated[list[str] | None, typer.Option(metavar="A,B", callback=split_names, help=_ENGINES)] = None,
    expected: Annotated[Path | None, typer.Option(metavar="FILE", help=_EXPECTED)] = None,
    outputs: Annotated[list[str] | None, typer.Option(metavar="NAMES", callback=split_names, help=_ANSWERS)] = None,
    rtol: Annotated[float | None, typer.Option(min=0, metavar="X", help="Relative tolerance; 1e-4 by default.")] = None,
    atol: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="Absolute tolerance; 1e-6 or less by default.")
    ] = None,
    outputs_only: Annotated[bool, typer.Option("--outputs-only", help="Leave the inner values out.")] = False,
    html: HtmlPath = None,
    as_json: AsJson = False,
    all_rows: AllRows = False,
    matmul_precision: MatmulPrecision = "highest",
) -> None:
    """Compare two engines, two models, or a model and saved answers, and name the first node that parts.

    With --other, layers are ranked by the error that each adds. The exit status is 0 if all values agree, and 1 if not.

    \b
    Examples:
      onnxloom compare model.onnx data.csv
      onnxloom compare model.onnx data.csv --other quantized.onnx --html layers.html
      onnxloom compare model.onnx data.csv --expected predictions.npy
      onnxloom compare network.onnx inputs.npz --matmul-precision high
    """
    check_outputs(html)
    from onnxloom.graph.load import load_model
    from onnxloom.inspection.comparing.answers import read_answers
    from onnxloom.inspection.comparing.compare import compare
    from onnxloom.inspection.comparing.engines import ENGINES
    from onnxloom.tables.batches import count_rows

    if outputs and not expected:
        raise typer.BadParameter("--outputs says what --expected answers, so it needs that option.")
    if other and expected:
        raise typer.BadParameter("Give --other or --expected, not both.")
    if engines and not (set(engines) <= set(ENGINES) and len(engines) in ((1, 2) if other or expected else (2,))):
        raise typer.BadParameter(f"--engines takes two of {', '.join(ENGINES)}.")
    loaded = load_model(model)
    fed = data.read(loaded)
    n_rows = count_rows(fed.feeds)
    answers = read_answers(loaded.graph, expected, outputs, fed.kept, n_rows) if expected else None
    report = compare(
        loaded,
        fed,
        other,
        engines or ("compiled", "onnxruntime"),
        expected=answers,
        rtol=rtol,
        atol=atol,
        outputs_only=outputs_only,
        matmul_precision=matmul_precision,
    )
    write_html(html, model, comparison=report)
    print_report(report, as_json, all_rows)
    if not report.ok:
        raise typer.Exit(1)
