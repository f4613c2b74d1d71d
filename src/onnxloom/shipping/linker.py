"""Makes a shared library for any target, with the C compiler and linker of the ziglang package."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from onnxloom.compiler.llvm.objects import object_file
from onnxloom.compiler.targets.target import LEVELS, Target
from onnxloom.errors import OnnxLoomError, printable
from onnxloom.shipping.cargo import Cargo


class System(NamedTuple):
    """`llvm` and `zig` follow the architecture in a triple, and name the oldest version to run on."""

    llvm: str
    zig: str
    library: str
    flags: tuple[str, ...]


SYSTEMS = {
    "linux": System(
        "unknown-linux-gnu", "linux-gnu.2.17", "lib{}.so", ("-Wl,-soname,{}", "-Wl,-z,defs", "-lm", "-lpthread")
    ),
    "macos": System("apple-macosx11.0", "macos.11.0", "lib{}.dylib", ("-Wl,-install_name,@rpath/{}",)),
    "windows": System("w64-windows-gnu", "windows-gnu", "{}.dll", ()),
}


def check_linker() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise OnnxLoomError("This needs a linker. Install it with: pip install 'onnxloom[compile]'")


def c_source(name: str) -> str:
    return (files("onnxloom.shipping") / "c" / name).read_text(encoding="utf-8")


def link_library(cargo: Cargo, name: str, source: str, flags: Sequence[str] = ()) -> Path:
    """From the executable's code and the C `source`, which can use `FUNCTIONS`, `missing_feature` and `EXPORTED`."""
    target, folder, system = cargo.target, cargo.folder, SYSTEMS[cargo.target.system]
    objects = []
    for number, module in enumerate(dict.fromkeys(code.module for code in cargo.functions)):
        objects.append(f"{number}.o")
        (folder / objects[-1]).write_bytes(object_file(module, f"{target.architecture}-{system.llvm}"))
    (folder / "objects.txt").write_text("\n".join(objects))
    (folder / "library.c").write_text(_prelude(target, [code.symbol for code in cargo.functions]) + source, "utf-8")
    library = system.library.format(name)
    command = [
        sys.executable,
        "-m",
        "ziglang",
        "cc",
        "-target",
        f"{target.architecture}-{system.zig}",
        "-mcpu=baseline",
    ]
    command += ["-shared", "-O2", "-s", "-fvisibility=hidden", "-o", library, "library.c", "@objects.txt", *flags]
    command += [flag.format(library) for flag in system.flags]
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "zig")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OnnxLoomError(f"The linker failed: {printable(done.stderr.strip()[:1000])}")
    return folder / library


def _prelude(target: Target, symbols: Sequence[str]) -> str:
    exported = "__declspec(dllexport)" if target.system == "windows" else '__attribute__((visibility("default")))'
    lines = [f"#define EXPORTED {exported}", *(f"#define NEEDS_{need}" for need in LEVELS[target.level].needs)]
    lines.append((files("onnxloom.compiler.targets") / "processor.c").read_text(encoding="utf-8"))
    lines += (f"extern void {symbol}(void);" for symbol in symbols)
    lines.append(f"static void (*const FUNCTIONS[])(void) = {{{', '.join(symbols)}}};\n")
    return "\n".join(lines)
