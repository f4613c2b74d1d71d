"""An npm package: the C host and the code as WebAssembly, the weights, and the JavaScript that loads and runs them."""

import gzip
import io
import json
import tarfile
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from blake3 import blake3

from onnxloom.compiler.targets.levels import LEVELS
from onnxloom.compiler.targets.target import Target
from onnxloom.errors import ModelError
from onnxloom.executable.cells import GROUPED_NUMBER, MISSING_MARKS
from onnxloom.graph.element_types import code_of
from onnxloom.shipping.c_library import check_ports, classes_of, driver_source, input_types
from onnxloom.shipping.cargo import Cargo
from onnxloom.shipping.columns import layout_of
from onnxloom.shipping.linker import c_source, link_library
from onnxloom.values import dtype_name

_WEIGHTS = "weights.bin"
_IDENTITY_BYTES = 8
# WebAssembly's memory holds 4 GiB, and the linker lays out half of that.
_MOST_WEIGHT_BYTES = 2000 << 20
_LARGEST_COMPRESSED = 16 << 20
# These serve Python's objects, or other threads.
_UNUSED = ("call", "text_codes", "assist", "watch", "offer", "withdraw")

_Port = dict[str, object]


def levels_up_to(target: Target) -> list[Target]:
    """A package has code for each. They differ only in their instructions, so one program for the first serves all."""
    names = [name for name, level in LEVELS.items() if level.architecture == target.architecture]
    return [target._replace(level=name) for name in names[: names.index(target.level) + 1]]


def write_npm_package(cargo: Cargo, name: str, version: str | None, highest: Target) -> Path:
    check_ports(cargo, "An npm package takes and gives tensors of JavaScript's types")
    if (size := cargo.weights.stat().st_size) > _MOST_WEIGHT_BYTES:
        raise ModelError(
            f"The weights take {size >> 20:,} MiB, and WebAssembly has room for {_MOST_WEIGHT_BYTES >> 20:,}."
        )
    driver = driver_source(cargo, "model", "one_thread.c")
    # All three files hold it, so that those of two models are never run together.
    digest = blake3("".join((driver, *(code.symbol for code in cargo.functions))).encode())
    identity = digest.update_mmap(cargo.weights).digest(_IDENTITY_BYTES)
    with cargo.weights.open("ab") as file:
        file.write(identity)
    number = int.from_bytes(identity, "little", signed=True)
    code = _linked(cargo, f"{driver}\n#define IDENTITY {number}LL\n{c_source('web.c')}", highest)
    inputs, outputs = [*_inputs(cargo)], [*_outputs(cargo)]
    version = version or f"{max(cargo.signature.metadata.version, 0)}.0.0-m{identity[:4].hex()}"
    contents: dict[str, bytes | Path] = {
        "package.json": _manifest(name, version).encode(),
        "model.js": _description(number, code, cargo.weights, inputs, outputs).encode(),
        "layout.js": _layout(cargo).encode(),
        "model.d.ts": _types(inputs, outputs).encode(),
    }
    for source in sorted((files("onnxloom.shipping") / "js").iterdir(), key=lambda source: source.name):
        contents[source.name] = source.read_bytes()
    contents |= {path.name: path for path in code.values()} | {_WEIGHTS: cargo.weights}
    package = cargo.folder / f"{name}-{version}.tgz"
    _write_archive(package, contents, is_large=size >= _LARGEST_COMPRESSED)
    return package


def _linked(cargo: Cargo, source: str, highest: Target) -> dict[str, Path]:
    """The module of each level whose code differs from that of the one below."""
    # Zeros take no room in a module. The loader puts the weights in their place.
    room = f"_Alignas(64) unsigned char onnxloom_weights[{cargo.weights.stat().st_size}];\n"
    (cargo.folder / "weights.c").write_text(room)
    modules: dict[str, Path] = {}
    for target in levels_up_to(highest):
        module = link_library(cargo._replace(target=target), target.level, source, ["weights.c"], unused=_UNUSED)
        if all(module.read_bytes() != lower.read_bytes() for lower in modules.values()):
            modules[target.level] = module
    return modules


def _inputs(cargo: Cargo) -> Iterator[_Port]:
    types = input_types(cargo, cargo.executables[-1])
    declared = {info.name: info.type for info in cargo.model.graph.inputs}
    for arg in cargo.signature.inputs:
        dtype = types[arg.name][0] if arg.name in types else getattr(declared[arg.name], "dtype", None)
        port: _Port = {"name": arg.name, "type": dtype_name(dtype), "shape": _shape(arg.shape)}
        yield port | ({"isRead": True, "typeNumber": code_of(types[arg.name][0])} if arg.name in types else {})


def _outputs(cargo: Cargo) -> Iterator[_Port]:
    for arg, result in zip(cargo.signature.outputs, cargo.results, strict=True):
        port: _Port = {"name": arg.name, "type": dtype_name(result.dtype), "shape": _shape(arg.shape)}
        classes = classes_of(cargo, arg.name)
        yield port | ({"classes": classes} if classes else {})


def _shape(sizes: list[int | str | None]) -> list[int | str]:
    return ["?" if size is None else size for size in sizes]


def _manifest(name: str, version: str) -> str:
    exports = {".": {"types": "./index.d.ts", "default": "./index.js"}, "./*": "./*"}
    fields = {"name": name, "version": version, "description": "A model that onnxloom has compiled", "type": "module"}
    entry = {"main": "index.js", "types": "index.d.ts", "exports": exports, "sideEffects": False}
    return json.dumps(fields | entry | {"engines": {"node": ">=18"}}, indent=2) + "\n"


def _description(identity: int, code: dict[str, Path], weights: Path, inputs: list[_Port], outputs: list[_Port]) -> str:
    def file_fields(path: Path) -> str:
        # Bundlers find a package's files by this very form.
        return f'bytes: {path.stat().st_size}, url: () => new URL("./{path.name}", import.meta.url)'

    lines = ["export const model = {", f"  identity: {identity}n,", "  code: ["]
    lines += (f'    {{ level: "{level}", {file_fields(path)} }},' for level, path in code.items())
    lines += ["  ],", f"  weights: {{ {file_fields(weights)} }},"]
    lines += [f"  inputs: {json.dumps(inputs)},", f"  outputs: {json.dumps(outputs)},", "};\n"]
    return "\n".join(lines)


def _layout(cargo: Cargo) -> str:
    values = {"layout": layout_of(cargo.model), "MISSING_MARKS": MISSING_MARKS, "GROUPED_NUMBER": GROUPED_NUMBER}
    return "".join(f"export const {name} = {json.dumps(value)};\n" for name, value in values.items())


def _types(inputs: list[_Port], outputs: list[_Port]) -> str:
    def field(port: _Port) -> str:
        return f"  {json.dumps(port['name'])}: Tensor<{json.dumps(port['type'])}>;"

    lines = ['import type { Tensor } from "./tensor.js";', "", "export interface Feeds {"]
    lines += (field(port) if "isRead" in port else f"  {json.dumps(port['name'])}?: Tensor;" for port in inputs)
    lines += ["}", "", "export interface Results {", *map(field, outputs), "}\n"]
    return "\n".join(lines)


def _write_archive(package: Path, contents: dict[str, bytes | Path], *, is_large: bool) -> None:
    # Large weights hardly shrink, and trying takes longer than compiling.
    with (
        gzip.GzipFile(package, "wb", compresslevel=0 if is_large else 6, mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w") as archive,
    ):
        for name, content in contents.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(content) if isinstance(content, bytes) else content.stat().st_size
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source:
                archive.addfile(entry, source)
