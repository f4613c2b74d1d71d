"""`onnxloom show`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxloom.cli.overwrites import check_outputs
from onnxloom.cli.reports import AllRows, AsJson, ModelPath, print_report, write_file

_PICTURES = (".svg", ".png", ".pdf")
_OUTPUT = "Write a file, of the kind that its name ends in: .html, .svg, .png, .pdf, .dot, .txt or .py."


def command(
    model: ModelPath,
    graph: Annotated[bool, typer.Option("--graph", help="Print every node, with inferred shapes.")] = False,
    tree: Annotated[int | None, typer.Option(metavar="N", help="Print one tree as rules, counting from 0.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="OUT", help=_OUTPUT)] = None,
    as_json: AsJson = False,
    all_rows: AllRows = False,
) -> None:
    """Summarise a model, print or draw its graph, or write it as a Python script.

    \b
    Examples:
      onnxloom show model.onnx
      onnxloom show model.onnx --graph
      onnxloom show forest.onnx --tree 0
      onnxloom show model.onnx -o report.html
    """
    check_outputs(output)
    import onnxloom

    if as_json and (graph or output or tree is not None):
        raise typer.BadParameter("--json prints the summary, so it goes without --graph, --tree and --output.")
    if output is not None:
        write_file(output, _content(model, output.suffix.lower(), tree))
    elif graph or tree is not None:
        print(onnxloom.to_text(model, tree=tree))
    else:
        print_report(onnxloom.show(model), as_json, all_rows)


def _content(model: Path, suffix: str, tree: int | None) -> str | bytes:
    import onnxloom
    from onnxloom.inspection.views.dot import draw

    writers = {".html": onnxloom.to_html, ".dot": onnxloom.to_dot, ".py": onnxloom.to_python}
    if suffix == ".txt":
        return onnxloom.to_text(model, tree=tree) + "\n"
    if tree is not None:
        raise typer.BadParameter("A tree's rules are text, so write them to a .txt file.")
    if suffix not in (*writers, *_PICTURES):
        raise typer.BadParameter(f"The output's name must end in one of {', '.join((*writers, *_PICTURES, '.txt'))}.")
    return draw(model, suffix[1:]) if suffix in _PICTURES else writers[suffix](model)
