"""No output replaces an input."""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import typer

from onnxloom.errors import OnnxLoomError
from onnxloom.files import check_replaceable, protecting

# The parameters, of any command, that name what it reads.
_MODELS, _DATA = ("model", "other"), ("data", "expected", "validation", "background")
_DATA_FILE = re.compile(r"(in|out)put_\d+\.(pb|json)|.*\.(csv|tsv|txt|tab|parquet|parq|pq)(\.\w+)?", re.IGNORECASE)
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_PIECE_BYTES, _LONGEST_ENTRY = 1 << 20, 17 << 10


def sparing_inputs(command: Callable[..., None]) -> Callable[..., None]:
    """While the command runs, nothing can be written over a file that its arguments give it to read."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        with protecting(functools.partial(_role_of, arguments)):
            command(**arguments)

    return run


def check_outputs(*paths: Path | None) -> None:
    """Refuses before the work is done, not after it."""
    given = [path for path in paths if path is not None]
    if len({path.resolve() for path in given}) < len(given):
        raise typer.BadParameter("Two outputs are the same file.")
    try:
        for path in given:
            check_replaceable(path)
    except OnnxLoomError as error:
        raise typer.BadParameter(str(error)) from None


def _role_of(arguments: Mapping[str, Any], target: Path) -> str | None:
    def named(parameters: tuple[str, ...]) -> Iterator[str]:
        for value in filter(None, map(arguments.get, parameters)):
            yield from map(os.fspath, value if isinstance(value, list | tuple) else [value])

    def is_target(path: Path) -> bool:
        return path.is_file() and path.samefile(target)

    for model in map(Path, named(_MODELS)):
        if is_target(model):
            return "the model"
        if any(map(is_target, _external_data(model))):
            return "the model's weights"
    return "the data" if any(is_target(path) for item in named(_DATA) for path in _data_files(item)) else None


def _data_files(item: str) -> Iterator[Path]:
    for path in map(Path, [item] if Path(item).exists() else glob.glob(item, recursive=True)):  # noqa: PTH207
        yield from (file for file in path.rglob("*") if _DATA_FILE.fullmatch(file.name)) if path.is_dir() else [path]


def _external_data(model: Path) -> set[Path]:
    """Found in the file's bytes, as the entry {key: "location", value: ...} of a tensor at any depth."""
    if not model.is_file():
        return set()
    locations, content = set(), b""
    with model.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            content = content[-_LONGEST_ENTRY:] + piece
            for match in _LOCATION.finditer(content):
                end = match.end() + sum((byte & 127) << 7 * at for at, byte in enumerate(match[1]))
                if end <= len(content):
                    locations.add(content[match.end() : end])
    return {model.parent / os.fsdecode(location) for location in locations}
