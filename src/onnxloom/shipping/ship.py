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
from onnxloom.compiler.targets.target import Target, checked_precision
from onnxloom.errors import OnnxLoomError, quoted
from onnxloom.files import replacing
from onnxloom.graph.load import ModelSource
from onnxloom.shipping.c_library import write_c_library
from onnxloom.shipping.cargo import cargo_of
from onnxloom.shipping.linker import check_linker
from onnxloom.shipping.npm_package import levels_up_to, write_npm_package
from onnxloom.shipping.training_rows import training_rows_notice
from onnxloom.shipping.wheel import write_wheel

_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9_]{0,98}[A-Za-z0-9])?")
_VERSION = re.compile(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9]+(\.[a-z0-9]+)*)?", re.ASCII)
_NPM_VERSION = re.compile(r"(0|[1-9]\d*)(\.(0|[1-9]\d*)){2}(-[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*)?", re.ASCII)
# An import of one of these gives Node's own module, whatever is installed.
_NODE_MODULES = frozenset(
    """
    assert async_hooks buffer child_process cluster console constants crypto dgram diagnostics_channel dns domain events
    fs http http2 https inspector module net node_modules os path perf_hooks process punycode querystring readline repl
    stream string_decoder sys timers tls trace_events tty url util v8 vm wasi worker_threads zlib
    """.split()  # noqa: SIM905
)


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
    """Compiles a model to a wheel that needs NumPy alone, a C header and library, or an npm package. Gives the files.

    `name` is that of the package, or the prefix in C. `target` reads like "aarch64-linux" or "x86_64-linux-avx512".
    `version` is the package's; by default it differs for each model, so that pip or npm replaces an earlier one.
    `matmul_precision` is as a session's.
    Warns if the files hold rows of the training data, as those of nearest neighbours do.
    """
    if to not in ("wheel", "c", "js"):
        raise OnnxLoomError(f"A model is compiled to 'wheel', 'c' or 'js', not to {quoted(to)}.")
    if version is not None:
        _check_version(version, to)
    name = _checked_name(_default_name(model, to) if name is None else name, to)
    chosen = _chosen_target(target, to)._replace(matmul_precision=checked_precision(matmul_precision))
    check_linker()
    with tempfile.TemporaryDirectory() as temporary:
        lowest = levels_up_to(chosen)[0] if to == "js" else chosen
        cargo = cargo_of(model, lowest, Path(temporary), zipmap=zipmap and to == "wheel")
        if to == "js":
            made = [write_npm_package(cargo, name, version, chosen)]
        elif to == "wheel":
            made = [write_wheel(cargo, name, version)]
        else:
            made = write_c_library(cargo, name)
        published = _published(made, Path(folder))
    if notice := training_rows_notice(cargo.model):
        warnings.warn(notice, stacklevel=2)
    return published


def _check_version(version: str, to: str) -> None:
    pattern, kind, example = (_NPM_VERSION, "an npm package", "1.2.0") if to == "js" else (_VERSION, "a wheel", "1.2")
    if not (isinstance(version, str) and pattern.fullmatch(version)):
        raise OnnxLoomError(f"The version {quoted(version)} is not one that {kind} can have, as '{example}' is.")


def _chosen_target(name: str | None, to: str) -> Target:
    target = target_named("web" if name is None and to == "js" else name)
    if (target.system == "web") != (to == "js"):
        raise OnnxLoomError(f"The target {target} does not go with {quoted(to)}: 'js' and 'wasm32' need each other.")
    return target


def _default_name(model: ModelSource, to: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", Path(model).stem if isinstance(model, str | os.PathLike) else "").strip("_")
    return stem if _NAME.fullmatch(stem) and not _is_taken(stem, to) else f"model_{stem[:90]}".rstrip("_")


def _is_taken(name: str, to: str) -> bool:
    if to == "js":
        return name in _NODE_MODULES
    return keyword.iskeyword(name) or name in sys.stdlib_module_names or name.lower() in ("numpy", "onnxloom")


def _checked_name(name: str, to: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise OnnxLoomError(
            f"The name {quoted(name)} is no identifier. It takes up to 100 ASCII letters, digits and underscores, "
            "starts with a letter, and does not end with an underscore."
        )
    if to != "c" and _is_taken(name, to):
        language = "Node" if to == "js" else "Python"
        raise OnnxLoomError(f"No package can be named {quoted(name)}, since that name has a meaning in {language}.")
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
