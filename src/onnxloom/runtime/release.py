"""Tells this copy of onnxloom from any other that might compile a model differently."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from blake3 import blake3

from onnxloom.version import __version__

# A change to these folders changes no executable.
_NO_PART = frozenset(
    (
        "__pycache__",
        "cli",
        "converting",
        "estimators",
        "explanation",
        "generation",
        "inspection",
        "shipping",
        "tables",
        "training",
        "verification",
    )
)
_PIECE_BYTES = 64 << 10


@cache
def release() -> str:
    """A checkout changes while its version stands, so this covers the code as well."""
    package, digest = Path(__file__).parents[1], blake3(__version__.encode())
    for path in [*_modules(package)] or [_archive(package)]:
        with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 - pathlib would double the time
            while piece := file.read(_PIECE_BYTES):
                digest.update(piece)
    return digest.hexdigest()


def _modules(package: Path) -> Iterator[str]:
    for folder, inner, names in os.walk(package):
        inner[:] = sorted(set(inner) - _NO_PART)
        yield from (f"{folder}/{name}" for name in sorted(names) if name.endswith((".py", ".pyc")))


def _archive(package: Path) -> str:
    """The zip file that holds the package, or else the frozen program."""
    return next((str(parent) for parent in package.parents if parent.is_file()), sys.executable)
