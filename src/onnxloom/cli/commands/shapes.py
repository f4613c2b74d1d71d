"""`onnxloom shapes`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxloom.cli.overwrites import check_outputs

_SET = "Put in a size for a symbol. May be repeated."
_OUTPUT = "Also write a copy of the model that declares the shapes."
_KEEP_GOING = "Report a node that can never run as a note, and infer the rest."


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    settings: Annotated[list[str] | None, typer.Option("--set", metavar="NAME=SIZE", help=_SET)] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help=_OUTPUT)] = None,
    keep_going: Annotated[bool, typer.Option("--keep-going", help=_KEEP_GOING)] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Infer each value's shape, and the input sizes that the model accepts.

    \b
    Examples:
      onnxloom shapes model.onnx
      onnxloom shapes model.onnx --set N=3 -o annotated.onnx
    """
    check_outputs(output)
    from onnxloom.shapes.report import infer_shapes

    sizes = [_setting(text) for text in settings or ()]
    if len(set(sizes)) > len(dict(sizes)):
        raise typer.BadParameter("a name is given two sizes.", param_hint="--set")
    shapes = infer_shapes(model, strict=not keep_going)
    if sizes:
        shapes = shapes.resolve(dict(sizes))
    if output:
        shapes.save_annotated(output)
    print(shapes.to_json() if as_json else shapes.to_text(rows=None))


def _setting(text: str) -> tuple[str, int]:
    name, _, size = (part.strip() for part in text.rpartition("="))
    if not (name and size.isdecimal() and len(size) < 30):
        raise typer.BadParameter(f"write a name and a whole number, such as N=3, not {text!r}.", param_hint="--set")
    return name, int(size)
