"""What the commands that look inside a model share: their arguments, their feeds, and how they print and save."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from onnxloom.cli.data_options import DATA_HELP, Columns, Decimal, Encoding, Header, Keep, Na, Separator

if TYPE_CHECKING:
    from onnxloom.graph.model import Model
    from onnxloom.inspection.feeding import Fed
    from onnxloom.reports import Report

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
NewModelPath = Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The ONNX file to write.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")]
AllRows = Annotated[bool, typer.Option("--all", help="Cut no table short.")]
MatmulPrecision = Annotated[
    Literal["highest", "high"], typer.Option(help="With high, a network's products run on int16: faster, less exact.")
]
HtmlPath = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write the graph with this report laid over it.")
]


@dataclass(frozen=True)
class DataArgument:
    """The DATA argument, with the options that say how to read it."""

    data: Annotated[str, typer.Argument(metavar="DATA", help=DATA_HELP)]
    keep: Keep = None
    columns: Columns = None
    encoding: Encoding = "utf-8"
    separator: Separator = None
    decimal: Decimal = None
    header: Header = None
    na: Na = None

    def read(self, model: Model, *, with_kept: bool = True) -> Fed:
        from onnxloom.inspection.feeding import ColumnOptions, read_fed

        options = dict(vars(self))
        path, columns = options.pop("data"), ColumnOptions(options.pop("keep"), options.pop("columns"))
        return read_fed(model, path, columns, with_kept=with_kept, **options)

    def feeds_for(self, model: Model) -> dict[str, Any]:
        return dict(self.read(model, with_kept=False).feeds)


def takes_data(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `DataArgument` in place of the command's parameter `data`."""
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "data"]
    fields = inspect.signature(DataArgument, eval_str=True).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        command(data=DataArgument(**{name: arguments.pop(name) for name in fields}), **arguments)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *fields.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def print_report(report: Report, as_json: bool, all_rows: bool) -> None:
    print(report.to_json() if as_json else report.to_text(None) if all_rows else report)


def write_file(path: Path, content: str | bytes) -> None:
    from onnxloom.files import replacing

    with replacing(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
    typer.echo(f"Wrote {path}.", err=True)


def write_html(path: Path | None, model: Path, **reports: Any) -> None:
    if path is not None:
        from onnxloom.inspection.page.document import to_html

        write_file(path, to_html(model, **reports))


def write_model(path: Path, model: Model) -> None:
    from onnxloom.graph.save import save_model
    from onnxloom.reports import counted

    save_model(model, path)
    typer.echo(f"Wrote {path}: {counted(sum(len(graph.nodes) for graph in model.graph.walk()), 'node')}.", err=True)
