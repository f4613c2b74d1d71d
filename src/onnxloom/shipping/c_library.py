"""A C header, and a library that holds the code, the weights and a driver for the executable's steps."""

import re
from collections.abc import Iterator
from pathlib import Path
from string import Template

import numpy as np

from onnxloom.errors import ModelError, listed
from onnxloom.executable import abi
from onnxloom.executable.format import Executable
from onnxloom.executable.shipped import shape_text
from onnxloom.graph.element_types import HALVES, code_of
from onnxloom.graph.model import ML
from onnxloom.kernels.ml.maps import zipmap_keys
from onnxloom.limits import MAX_TENSOR_BYTES
from onnxloom.shapes.result import OnnxKind
from onnxloom.shipping.c_columns import column_lines, column_tables
from onnxloom.shipping.c_tables import Tables, braces, c_string, c_tensor, packed_words
from onnxloom.shipping.cargo import Cargo
from onnxloom.shipping.linker import c_source, link_library
from onnxloom.values import STRING, DType, dtype_name

_MAX_RANK = 16
_DTYPES = (
    *map(np.dtype, ("f4", "u1", "i1", "u2", "i2", "i4", "i8", "?", "f8", "u4", "u8")),
    *sorted(HALVES, key=code_of),
    STRING,
)
_SECTIONS = {"linux": ".section .rodata", "macos": ".const", "windows": '.section .rdata,"dr"'}


def write_c_library(cargo: Cargo, name: str) -> list[Path]:
    check_ports(cargo, "A C library takes and gives tensors of C's types")
    header = cargo.folder / f"{name}.h"
    header.write_text(_header(cargo, name), "utf-8")
    (cargo.folder / "weights.s").write_text(_weights_assembly(cargo))
    source = f"#define {name.upper()}_API EXPORTED\n{driver_source(cargo, name, 'workers.c')}"
    source = "\n".join((source, *column_tables(cargo), c_source("columns.c")))
    flags = ["weights.s"]
    import_libraries = []
    if cargo.target.system == "windows":
        # A Windows program links with a second file, which lists the library's functions.
        import_libraries.append(cargo.folder / f"{name}.lib")
        flags.append(f"-Wl,--out-implib,{name}.lib")
    return [header, link_library(cargo, name, source, flags), *import_libraries]


def driver_source(cargo: Cargo, name: str, threads_file: str) -> str:
    """The C host with this model's tables. It needs a definition of `onnxloom_weights`."""
    parts = [
        _header(cargo, name),
        f"#define NAMED(x) {name}_##x",
        f"#define CONSTANT(x) {name.upper()}_##x",
        c_source("tables.h"),
        *_tables(cargo),
        c_source(threads_file),
        c_source("message.c"),
        c_source("driver.c"),
    ]
    return "\n".join(parts)


def _weights_assembly(cargo: Cargo) -> str:
    system = cargo.target.system
    symbol = "_onnxloom_weights" if system == "macos" else "onnxloom_weights"
    hidden = {"linux": f".hidden {symbol}", "macos": f".private_extern {symbol}", "windows": ""}[system]
    head = _SECTIONS[system], f".globl {symbol}", hidden, ".p2align 6", f"{symbol}:"
    return "\n".join((*head, f'.incbin "{cargo.weights.name}"', ".byte 0\n"))


def check_ports(cargo: Cargo, rule: str) -> None:
    """Refuses the inputs and outputs that the C host cannot pass, with a message that starts with `rule`."""

    def is_plain(dtype: DType | None, rank: int) -> bool:
        return dtype is not None and dtype in _DTYPES and rank < _MAX_RANK

    others = []
    for info, given in zip(cargo.signature.needed, cargo.executables[0].variant, strict=True):
        if given is None or not is_plain(given[0], len(given[1])):
            others.append(info.name)
    for arg, result in zip(cargo.signature.outputs, cargo.results, strict=True):
        if result.kind is not OnnxKind.TENSOR or not is_plain(result.dtype, len(result.shape or ())):
            others.append(arg.name)
    if others:
        raise ModelError(f"{rule}, and {listed(others)} is none.")


def input_types(cargo: Cargo, executable: Executable) -> dict[str, tuple[DType, tuple[int | str, ...]]]:
    """Of those that the outputs need."""
    pairs = zip(cargo.signature.needed, executable.variant, strict=True)
    return {info.name: given for info, given in pairs if given}


def _type_text(dtype: DType | None, shape: tuple[object, ...] | None) -> str:
    """The symbols of the inputs' sizes are the compiler's own. Others hold names from the model."""
    sizes = ["..."] if shape is None else [str(size) if re.fullmatch(r"n?[0-9]+", str(size)) else "?" for size in shape]
    return dtype_name(dtype) + shape_text(sizes)


def _header(cargo: Cargo, name: str) -> str:
    signature = cargo.signature
    types = input_types(cargo, cargo.executables[0])
    inputs = (_type_text(*types[arg.name]) if arg.name in types else "not read" for arg in signature.inputs)
    outputs = (_type_text(result.dtype, result.shape) for result in cargo.results)
    ports = [
        f" * {role}[{position}]: {c_string(arg.name)}, {text}"
        for role, args, texts in (("inputs", signature.inputs, inputs), ("outputs", signature.outputs, outputs))
        for position, (arg, text) in enumerate(zip(args, texts, strict=True))
    ]
    columns = column_lines(cargo)
    constants = (f"    {name.upper()}_{dtype_name(dtype).upper()} = {code_of(dtype)}" for dtype in _DTYPES)
    counts = {"n_inputs": len(signature.inputs), "n_outputs": len(signature.outputs), "max_rank": _MAX_RANK}
    return Template(c_source("header.h")).substitute(
        counts,
        prefix=name,
        PREFIX=name.upper(),
        target=cargo.target,
        ports="\n".join((*ports, *columns)),
        n_columns=len(columns),
        types=",\n".join(constants),
    )


def _program(cargo: Cargo, executable: Executable, tables: Tables) -> str:
    types = input_types(cargo, executable)
    symbols = [0, *dict.fromkeys(size for _, shape in types.values() for size in shape if isinstance(size, str))]
    inputs = []
    for arg in cargo.signature.inputs:
        dtype, shape = types.get(arg.name, (None, ()))
        numbers = braces(symbols.index(size) if isinstance(size, str) else 0 for size in shape)
        slot = [*types].index(arg.name) if arg.name in types else -1
        inputs.append(braces((slot, numbers, c_string(_type_text(dtype, shape)))))
    return tables.program(executable.program, tables.array("Input", inputs))


def _tables(cargo: Cargo) -> Iterator[str]:
    tables = Tables()
    types = input_types(cargo, cargo.executables[-1])
    programs = [_program(cargo, executable, tables) for executable in cargo.executables]
    inputs = [
        braces((c_string(arg.name), c_tensor(*types.get(arg.name, (None, ()))))) for arg in cargo.signature.inputs
    ]
    outputs = []
    for arg, result in zip(cargo.signature.outputs, cargo.results, strict=True):
        classes = classes_of(cargo, arg.name)
        tensor = c_tensor(result.dtype, result.shape)
        outputs.append(braces((c_string(arg.name), tensor, len(classes), tables.strings(classes) if classes else 0)))
    shapes = "; ".join(f"{name!r} as {shape_text(shape)}" for name, (_, shape) in types.items())
    words = {"INPUTS": tables.array("Port", inputs), "OUTPUTS": tables.array("Port", outputs)}
    words["PROGRAMS"] = tables.array("HostProgram", programs)
    words["PACKED_TAPES"] = tables.array("uint8_t", packed_words(tables.tape_words))
    words["ITEM_BYTES"] = tables.array("int", (f"[{code_of(dtype)}] = {dtype.itemsize}" for dtype in _DTYPES))
    words |= {"TARGET": c_string(cargo.target), "SHAPES": c_string(shapes[:300])}
    numbered = {f"ABI_{name}": value for name, value in vars(abi).items() if type(value) is int}
    numbered |= {f"ENTRY_{name.upper()}": place for place, name in enumerate(abi.ENTRIES)}
    numbered |= {"N_SLOTS": tables.n_slots + 1, "N_PROGRAMS": len(programs), "MOST_ELEMENTS": MAX_TENSOR_BYTES}
    numbered["N_TAPE_WORDS"] = len(tables.tape_words)
    numbered["N_SYMBOLS"] = sum(len(shape) for _, shape in types.values())
    yield from tables.lines
    yield from (f"#define {name} {value}" for name, value in (words | numbered).items())


def classes_of(cargo: Cargo, output: str) -> list[object]:
    node = cargo.model.graph.producers.get(output)
    while node and node.is_op("Identity"):
        node = cargo.model.graph.producers.get(node.inputs[0])
    return zipmap_keys(node).tolist() if node and node.is_op("ZipMap", domain=ML) else []
