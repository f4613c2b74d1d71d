"""Makes a shared library or a WebAssembly module, with the C compiler and linker of the ziglang package."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Collection, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from onnxloom.compiler.llvm.objects import object_file
from onnxloom.compiler.targets.target import Target
from onnxloom.errors import OnnxLoomError, printable
from onnxloom.shipping.cargo import Cargo


class _LibraryStyle(NamedTuple):
    """Templates: of a library's file name from its name, and of the linker's flags from that file name."""

    file_name: str
    flags: tuple[str, ...]


_STYLES = {
    "linux": _LibraryStyle("lib{}.so", ("-shared", "-Wl,-soname,{}", "-Wl,-z,defs", "-lm", "-lpthread")),
    "macos": _LibraryStyle(
        "lib{}.dylib",
        (
            "-shared",
            "-Wl,-install_name,@rpath/{}",
        ),
    ),
    "windows": _LibraryStyle("{}.dll", ("-shared",)),
    "web": _LibraryStyle("{}.wasm", ("-mexec-model=reactor", "-Wl,-z,stack-size=1048576")),
}


def check_linker() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise OnnxLoomError("This needs a linker. Install it with: pip install 'onnxloom[compile]'")


def c_source(name: str) -> str:
    return (files("onnxloom.shipping") / "c" / name).read_text(encoding="utf-8")


def link_library(
    cargo: Cargo, name: str, source: str, flags: Sequence[str] = (), *, unused: Collection[str] = ()
) -> Path:
    """From the executable's code and the C `source`, which can use `FUNCTIONS`, `missing_feature` and `EXPORTED`.

    The functions named in `unused` are left out, and have a null address.
    """
    target, folder = cargo.target, cargo.folder
    style = _STYLES[target.system]
    symbols = [None if code.function in unused else code.symbol for code in cargo.functions]
    objects = []
    for number, module in enumerate(
        dict.fromkeys(code.module for code in cargo.functions if code.function not in unused)
    ):
        objects.append(f"{number}.o")
        (folder / objects[-1]).write_bytes(object_file(module._replace(target=target), target.platform.shipped_triple))
    (folder / "objects.txt").write_text("\n".join(objects))
    (folder / "library.c").write_text(_prelude(target, symbols) + source, "utf-8")
    library = style.file_name.format(name)
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target.platform.zig_triple, "-mcpu=baseline"]
    command += ["-O2", "-s", "-fvisibility=hidden", "-o", library, "library.c", "@objects.txt", *flags]
    command += [flag.format(library) for flag in style.flags]
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "zig")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OnnxLoomError(f"The linker failed: {printable(done.stderr.strip()[:1000])}")
    return folder / library


def _prelude(target: Target, symbols: Sequence[str | None]) -> str:
    exported = "__declspec(dllexport)" if target.system == "windows" else '__attribute__((visibility("default")))'
    lines = [f"#define EXPORTED {exported}"]
    lines += (f"#define NEEDS_{need}" for need in target.abilities.needs)
    lines.append((files("onnxloom.compiler.targets") / "processor.c").read_text(encoding="utf-8"))
    # WebAssembly checks the type of each function that C calls, and those have this one.
    lines += (f"extern long long {symbol}(long long *);" for symbol in symbols if symbol)
    # Native code reads each address as an 8-byte word, whatever the size of a pointer.
    entries = ", ".join(f"{{{symbol or 0}}}" for symbol in symbols)
    lines.append(
        f"static const union {{ long long (*address)(long long *); long long word; }} FUNCTIONS[] = {{{entries}}};\n"
    )
    return "\n".join(lines)
