"""`onnxloom generate`."""

import re
import sys
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, cast

import typer

from onnxloom.cli.reports import MatmulPrecision
from onnxloom.errors import printable

# A model's text must not drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def command(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A decoder's folder, or one model in it.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask; - reads it from standard input.")],
    max_new_tokens: Annotated[int, typer.Option(min=0, help="The most tokens to write.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token; more draws one.")] = 0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw from so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw from the likeliest tokens that make up this share.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the draws repeat.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    chat: Annotated[bool, typer.Option(help="Whether to use the chat template, or to continue the text.")] = True,
    threads: Annotated[int | None, typer.Option(min=1, help="By default, the cores available.")] = None,
    matmul_precision: MatmulPrecision = "highest",
) -> None:
    """Answer a prompt with a language model, and print the words as they come.

    \b
    Examples:
      onnxloom generate smollm "Why is the sky blue?"
      onnxloom generate smollm "Once upon a time" --no-chat --temperature 0.8 --top-p 0.95
    """
    import onnxloom
    from onnxloom.generation.folder import folder_of, model_in
    from onnxloom.generation.text import TextCoder

    if not folder.exists():
        raise typer.BadParameter(f"There is no folder {printable(str(folder))}.")
    model = model_in(folder)
    coder = TextCoder(folder_of(model))
    ids = coder.encode(sys.stdin.read() if prompt == "-" else prompt, system, chat=chat)
    session = onnxloom.InferenceSession(model, threads=threads, matmul_precision=matmul_precision)
    tokens = onnxloom.generate(
        session,
        ids,
        max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=coder.end_tokens(),
    )
    # On Windows, a file or a pipe has an encoding that lacks most characters.
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        for piece in coder.decode(ids, tokens):
            print(_CONTROLS.sub(lambda found: printable(found[0]), piece), end="", flush=True)
    finally:
        print()
