"""The `onnxloom` command."""

import gc
import importlib
import pkgutil
from typing import Annotated

import typer

from onnxloom.cli import commands
from onnxloom.cli.failures import guarded, show_warnings_plainly, unwind_on_termination
from onnxloom.cli.overwrites import sparing_inputs
from onnxloom.garbage import fewer_collections
from onnxloom.version import __version__


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onnxloom {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The ONNX runtime you can see into."""


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_options)
    for module in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{module.name}").command
        app.command(module.name)(guarded(sparing_inputs(command)))
    return app


def main() -> None:
    unwind_on_termination()
    show_warnings_plainly()
    try:
        with fewer_collections():
            build_app()(prog_name="onnxloom")
    finally:
        # A search for cycles at exit would find nothing.
        gc.freeze()


if __name__ == "__main__":
    main()
