"""`onnxloom optimize`."""

from typing import Annotated

import typer

from onnxloom.cli.overwrites import check_outputs
from onnxloom.cli.reports import ModelPath, NewModelPath, write_model


def command(
    model: ModelPath,
    output: NewModelPath,
    float64: Annotated[bool, typer.Option("--float64", help="Also widen every float to float64.")] = False,
) -> None:
    """Fold constants and shapes, drop repeated and dead nodes, and save the result as standard ONNX.

    \b
    Examples:
      onnxloom optimize model.onnx -o small.onnx
      onnxloom optimize model.onnx --float64 -o wide.onnx
    """
    check_outputs(output)
    from onnxloom.passes.editing import optimized, widened

    write_model(output, optimized(widened(model) if float64 else model))
