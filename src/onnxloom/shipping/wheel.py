"""A wheel: the library, the weights, and a copy of the `executable` package to load them."""

import base64
import hashlib
import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
from blake3 import blake3

from onnxloom.errors import ModelError
from onnxloom.executable import shipped, storage
from onnxloom.shipping.cargo import Cargo
from onnxloom.shipping.columns import layout_of
from onnxloom.shipping.linker import c_source, link_library
from onnxloom.values import DType
from onnxloom.version import __version__

_LARGEST_COMPRESSED = 16 << 20
_PACKAGE = '''"""A model that onnxloom has compiled. `InferenceSession().run(None, feeds)` gives its outputs."""

from {0}._loader.errors import FeedError, OnnxLoomError, RunError
from {0}._loader.executable.shipped import InferenceSession

__all__ = ["FeedError", "InferenceSession", "OnnxLoomError", "RunError"]
'''


def write_wheel(cargo: Cargo, name: str, version: str | None) -> Path:
    storage.loads(storage.dumps((cargo.signature, cargo.executables)), _check_dtype)
    library = link_library(cargo, "model", c_source("wheel.c"))
    description = storage.dumps((cargo.signature, cargo.executables, library.name))
    contents: dict[str, bytes | Path] = {f"{name}/__init__.py": _PACKAGE.format(name).encode()}
    contents |= {f"{name}/_loader/{path}": source.encode() for path, source in _loader_files(f"{name}._loader")}
    contents |= {f"{name}/{shipped.DESCRIPTION}": description, f"{name}/{shipped.WEIGHTS}": cargo.weights}
    contents[f"{name}/{shipped.LAYOUT}"] = json.dumps(layout_of(cargo.model)).encode()
    contents[f"{name}/{library.name}"] = library
    record = [_record_line(path, content) for path, content in contents.items()]
    if version is None:
        digest = blake3("".join(record).encode()).hexdigest(4)
        version = f"{max(cargo.signature.metadata.version, 0)}+m{digest}"
    platforms = cargo.target.platform.wheel_tags
    stem = f"{re.sub('_+', '_', name).lower()}-{version}"
    for file_name, text in _dist_info(name, version, str(cargo.target), platforms).items():
        path = f"{stem}.dist-info/{file_name}"
        contents[path] = text.encode()
        record.append(_record_line(path, contents[path]))
    record.append(f"{stem}.dist-info/RECORD,,\n")
    contents[f"{stem}.dist-info/RECORD"] = "".join(record).encode()
    wheel = cargo.folder / f"{stem}-py3-none-{'.'.join(platforms)}.whl"
    _write_archive(wheel, contents)
    return wheel


def _check_dtype(name: str) -> DType:
    # Importing ml_dtypes has taught this process's NumPy its names.
    if np.dtype(name).type.__module__ != "numpy":
        raise ModelError(f"The model cannot be a wheel: it passes arrays of {name}, a type that NumPy alone lacks.")
    return np.dtype(name)


def _loader_files(package: str) -> Iterator[tuple[str, str]]:
    root = files("onnxloom")
    own = sorted(f"executable/{file.name}" for file in (root / "executable").iterdir() if file.name.endswith(".py"))
    yield "__init__.py", ""
    for path in ("errors.py", "limits.py", "values.py", *own):
        yield path, re.sub(r"(?m)^from onnxloom\b", f"from {package}", (root / path).read_text(encoding="utf-8"))


def _dist_info(name: str, version: str, target: str, platforms: tuple[str, ...]) -> dict[str, str]:
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Summary: A model compiled for {target}", "Requires-Python: >=3.11", "Requires-Dist: numpy>=2,<3"]
    wheel = ["Wheel-Version: 1.0", f"Generator: onnxloom {__version__}", "Root-Is-Purelib: false"]
    wheel += [f"Tag: py3-none-{platform}" for platform in platforms]
    return {"METADATA": "\n".join((*metadata, "")), "WHEEL": "\n".join((*wheel, ""))}


def _record_line(path: str, content: bytes | Path) -> str:
    if isinstance(content, bytes):
        digest = hashlib.sha256(content)
        size = len(content)
    else:
        with content.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
            size = file.tell()
    return f"{path},sha256={base64.urlsafe_b64encode(digest.digest()).rstrip(b'=').decode()},{size}\n"


def _write_archive(wheel: Path, contents: dict[str, bytes | Path]) -> None:
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, content in contents.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100644 << 16  # A regular file that all may read.
            is_large = isinstance(content, Path) and content.stat().st_size >= _LARGEST_COMPRESSED
            # Large weights hardly shrink, and trying takes longer than compiling.
            entry.compress_type = zipfile.ZIP_STORED if is_large else zipfile.ZIP_DEFLATED
            if isinstance(content, bytes):
                archive.writestr(entry, content)
                continue
            entry.file_size = content.stat().st_size
            with content.open("rb") as source, archive.open(entry, "w") as member:
                shutil.copyfileobj(source, member)
