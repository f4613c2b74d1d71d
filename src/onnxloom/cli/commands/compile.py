"""`onnxloom compile`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxloom.cli.reports import MatmulPrecision, ModelPath

_TARGET = "A system and a level of processor, such as aarch64-linux or x86_64-linux-avx512; or native."


def command(
    model: ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to write.")] = Path("dist"),
    to: Annotated[str, typer.Option(metavar="wheel|c|js", help="A wheel, a C library, or an npm package.")] = "wheel",
    name: Annotated[str | None, typer.Option(help="The package, or the prefix in C. By default the file's.")] = None,
    target: Annotated[str | None, typer.Option(help=_TARGET)] = None,
    zipmap: Annotated[bool, typer.Option(help="Whether a wheel gives a classifier's probabilities as dicts.")] = True,
    version: Annotated[str | None, typer.Option(help="The package's version.")] = None,
    matmul_precision: MatmulPrecision = "highest",
) -> None:
    """Compile a model to a wheel that needs NumPy alone, a C library or an npm package, and print the files written.

    \b
    Examples:
      onnxloom compile model.onnx -o dist --name credit
      onnxloom compile model.onnx -o dist --to c --target aarch64-linux
      onnxloom compile model.onnx -o dist --to js
    """
    import onnxloom

    for path in onnxloom.compile(
        model,
        output,
        to=to,
        name=name,
        target=target,
        zipmap=zipmap,
        version=version,
        matmul_precision=matmul_precision,
    ):
        print(path)
