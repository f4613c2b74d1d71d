"""`onnxloom trace`."""

from typing import Annotated, Literal

import typer

from onnxloom.cli.overwrites import check_outputs
from onnxloom.cli.reports import AsJson, DataArgument, HtmlPath, ModelPath, print_report, takes_data, write_html

_NAME = "Keep the values whose name matches; * stands for any text. May be repeated."
_OPERATOR = "Keep the values that this operator writes. May be repeated."
_ITERATIONS = "Keep the first N iterations of each loop. NaN is looked for in all of them."
_ENGINE = "The values always come from NumPy. With compiled, that engine's outputs are checked against them."


@takes_data
def command(
    model: ModelPath,
    data: DataArgument,
    name: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help=_NAME)] = None,
    operator: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_OPERATOR)] = None,
    iterations: Annotated[int, typer.Option(min=0, metavar="N", help=_ITERATIONS)] = 3,
    engine: Annotated[Literal["compiled", "numpy"], typer.Option(help=_ENGINE)] = "compiled",
    html: HtmlPath = None,
    as_json: AsJson = False,
) -> None:
    """Print a summary of every value of a run, and point to the first NaN or infinity that reaches an output.

    If a node fails, the values before it are printed, and the exit status is 1.

    \b
    Examples:
      onnxloom trace model.onnx data.csv
      onnxloom trace model.onnx feeds.npz --name '*attention*' --html trace.html
    """
    check_outputs(html)
    from onnxloom.runtime.session import InferenceSession
    from onnxloom.tables.sessions import parts_of

    session = InferenceSession(model, engine=engine)
    feeds = data.feeds_for(parts_of(session).model)
    trace = session.trace(feeds, names=name, operators=operator, iterations=iterations, values=False, partial=True)
    write_html(html, model, trace=trace)
    print_report(trace, as_json, all_rows=True)
    if trace.error:
        raise trace.error
