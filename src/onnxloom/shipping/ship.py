"""`onnxloom.compile`."""

import keyword
import os
import re
import shutil
import sys
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path

from onnxloom.compiler.targets.naming import target_named
from onnxloom.compiler.targets.target import checked_precision
from onnxloom.errors import OnnxLoomError, quoted
from onnxloom.files import replacing
from onnxloom.graph.load import ModelSource
from onnxloom.shipping.c_library import write_c_library
from onnxloom.shipping.cargo import cargo_of
from onnxloom.shipping.linker import check_linker
from onnxloom.shipping.training_rows import training_rows_notice
from onnxloom.shipping.wheel import write_wheel

_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9_]{0,98}[A-Za-z0-9])?")
_VERSION = re.compile(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9]+(\.[a-z0-9]+)*)?", re.ASCII)


def compile(
    model: ModelSource,
    folder: str | os.PathLike[str],
    *,
    to: str = "wheel",
    name: str | None = None,
    target: str | None = None,
    zipmap: bool = True,
    version: str | None = None,
    matmul_precision: str = "highest",
) -> list[Path]:
    """Compiles a model to a wheel that needs NumPy alone, or to a C header and library. Gives the files written.

    `name` is that of the package, or the prefix in C. `target` reads like "aarch64-linux" or "x86_64-linux-avx512".
    `version` is the wheel's; by default it differs for each model, so that pip replaces an earlier one.
    `matmul_precision` is as a session's.
    Warns if the files hold rows of the training data, as those of nearest neighbours do.
    """
    if to not in ("wheel", "c"):
        raise OnnxLoomError(f"A model is compiled to 'wheel' or 'c', not to {quoted(to)}.")
    if version is not None and not (isinstance(version, str) and _VERSION.fullmatch(version)):
        raise OnnxLoomError(f"The version {quoted(version)} is not one that a wheel can have, as '1.2' is.")
    name = _checked_name(_default_name(model) if name is None else name, to)
    chosen = target_named(target)._replace(matmul_precision=checked_precision(matmul_precision))
    check_linker()
    with tempfile.TemporaryDirectory() as temporary:
        cargo = cargo_of(model, chosen, Path(temporary), zipmap=zipmap and to == "wheel")
        made = [write_wheel(cargo, name, version)] if to == "wheel" else write_c_library(cargo, name)
        published = _published(made, Path(folder))
    if notice := training_rows_notice(cargo.model):
        warnings.warn(notice, stacklevel=2)
    return published


def _default_name(model: ModelSource) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", Path(model).stem if isinstance(model, str | os.PathLike) else "").strip("_")
    return stem if _NAME.fullmatch(stem) and not _is_taken(stem) else f"model_{stem[:90]}".rstrip("_")


def _is_taken(name: str) -> bool:
    return keyword.iskeyword(name) or name in sys.stdlib_module_names or name.lower() in ("numpy", "onnxloom")


def _checked_name(name: str, to: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise OnnxLoomError(
            f"The name {quoted(name)} is no identifier. It takes up to 100 ASCII letters, digits and underscores, "
            "starts with a letter, and does not end with an underscore."
        )
    if to == "wheel" and _is_taken(name):
        raise OnnxLoomError(f"No package can be named {quoted(name)}, since that name has a meaning in Python.")
    return name


def _published(made: list[Path], folder: Path) -> list[Path]:
    """No file takes its place until all are there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OnnxLoomError(f"Cannot make the folder {quoted(folder)}: {error.strerror}.") from None
    with ExitStack() as stack:
        for path in made:
            shutil.copy(path, stack.enter_context(replacing(folder / path.name)))
    return [folder / path.name for path in made]
