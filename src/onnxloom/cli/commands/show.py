"""`onnxloom show`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from onnxloom.cli.overwrites import check_outputs
from onnxloom.cli.reports import AllRows, AsJson, MatmulPrecision, ModelPath, print_report, write_file

_PICTURES = (".svg", ".png", ".pdf")
_OUTPUT = "Write a file, of the kind that its name ends in: .html, .svg, .png, .pdf, .dot, .txt or .py."
_STAGE = "Print what the compiler makes: graph, loops, schedule, llvm or assembly."


def command(
    model: ModelPath,
    graph: Annotated[bool, typer.Option("--graph", help="Print every node, with inferred shapes.")] = False,
    tree: Annotated[int | None, typer.Option(metavar="N", help="Print one tree as rules, counting from 0.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help=_OUTPUT)] = None,
    stage: Annotated[str | None, typer.Option(metavar="NAME", help=_STAGE)] = None,
    target: Annotated[str | None, typer.Option(help="Show the stage for another machine, as aarch64-linux.")] = None,
    as_json: AsJson = False,
    all_rows: AllRows = False,
    matmul_precision: MatmulPrecision = "highest",
) -> None:
    """Summarise a model, print or draw its graph, or write it as a Python script.

    \b
    Examples:
      onnxloom show model.onnx
      onnxloom show model.onnx --graph
      onnxloom show forest.onnx --tree 0
      onnxloom show model.onnx --stage schedule --target aarch64-linux
      onnxloom show model.onnx -o report.html
    """
    check_outputs(output)
    import onnxloom

    options: dict[str, Any] = {"tree": tree, "stage": stage, "target": target}
    if matmul_precision != "highest":
        options["matmul_precision"] = matmul_precision
    is_text = any(value is not None for value in options.values())
    if as_json and (graph or output or is_text):
        raise typer.BadParameter("--json prints the summary, so it goes without --graph, --tree, --stage and --output.")
    if output is not None and output.suffix.lower() == ".txt":
        write_file(output, onnxloom.to_text(model, **options) + "\n")
    elif output is not None and is_text:
        raise typer.BadParameter("A tree's rules and the compiler's stages are text, so write them to a .txt file.")
    elif output is not None:
        write_file(output, _content(model, output.suffix.lower()))
    elif graph or is_text:
        print(onnxloom.to_text(model, **options))
    else:
        print_report(onnxloom.show(model), as_json, all_rows)


def _content(model: Path, suffix: str) -> str | bytes:
    import onnxloom
    from onnxloom.inspection.views.dot import draw

    writers = {".html": onnxloom.to_html, ".dot": onnxloom.to_dot, ".py": onnxloom.to_python}
    if suffix not in (*writers, *_PICTURES):
        raise typer.BadParameter(f"The output's name must end in one of {', '.join((*writers, *_PICTURES, '.txt'))}.")
    return draw(model, suffix[1:]) if suffix in _PICTURES else writers[suffix](model)
