"""`onnxloom extract`."""

from typing import Annotated

import typer

from onnxloom.cli.data_options import split_names
from onnxloom.cli.overwrites import check_outputs
from onnxloom.cli.reports import ModelPath, NewModelPath, write_model

_INPUTS = "The values to start from. The model's inputs follow, where they are still needed."
_OUTPUTS = "The values to end at. By default the model's outputs."


def command(
    model: ModelPath,
    output: NewModelPath,
    inputs: Annotated[list[str] | None, typer.Option(metavar="NAMES", callback=split_names, help=_INPUTS)] = None,
    outputs: Annotated[list[str] | None, typer.Option(metavar="NAMES", callback=split_names, help=_OUTPUTS)] = None,
) -> None:
    """Cut out the part of a model between any of its values. `onnxloom show --graph` lists them.

    \b
    Examples:
      onnxloom extract model.onnx --outputs hidden -o front.onnx
      onnxloom extract model.onnx --inputs hidden -o back.onnx
    """
    if not (inputs or outputs):
        raise typer.BadParameter("Say where to cut with --inputs, --outputs or both.")
    check_outputs(output)
    from onnxloom.passes.editing import extracted

    write_model(output, extracted(model, inputs, outputs))
