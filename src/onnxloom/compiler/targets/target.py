"""The processors that code can be made for. Naming this machine's needs no LLVM, so a warm start can do it."""

import os
import sys
from functools import cache
from typing import NamedTuple

from onnxloom.compiler.targets import processor
from onnxloom.errors import OnnxLoomError, listed, quoted


class Level(NamedTuple):
    """A set of instructions. `cpu` and `features` are LLVM's words for it, and `needs` are NumPy's."""

    architecture: str
    cpu: str
    features: tuple[str, ...]
    needs: tuple[str, ...]
    vector_bytes: int
    vector_registers: int


# From the least to the most that a processor of each architecture can do.
LEVELS = {
    "baseline": Level("x86_64", "x86-64", (), (), 16, 16),
    "avx2": Level("x86_64", "x86-64-v3", (), ("AVX2", "FMA3", "F16C"), 32, 16),
    "avxvnni": Level("x86_64", "x86-64-v3", ("avxvnni",), ("AVX2", "FMA3", "F16C", "AVX_VNNI"), 32, 16),
    "avx512": Level("x86_64", "x86-64-v4", (), ("AVX512_SKX",), 64, 32),
    "avx512vnni": Level("x86_64", "x86-64-v4", ("avx512vnni",), ("AVX512_SKX", "AVX512VNNI"), 64, 32),
    "neon": Level("aarch64", "generic", ("neon",), (), 16, 32),
    "dotprod": Level("aarch64", "generic", ("neon", "dotprod"), ("ASIMDDP",), 16, 32),
}
# For Linux, LLVM would call functions such as sincosf, which macOS lacks.
_ELF_SYSTEMS = {"linux": "unknown-linux-gnu", "macos": "unknown-unknown-elf", "windows": "pc-windows-msvc-elf"}


class Target(NamedTuple):
    """`level` is a key of LEVELS, and `system` is "linux", "macos" or "windows"."""

    level: str
    system: str

    @property
    def architecture(self) -> str:
        return LEVELS[self.level].architecture

    @property
    def vector_bytes(self) -> int:
        return LEVELS[self.level].vector_bytes

    @property
    def vector_registers(self) -> int:
        return LEVELS[self.level].vector_registers

    @property
    def elf_triple(self) -> str:
        """For ELF objects, on whichever system, with that system's way to call."""
        return f"{self.architecture}-{_ELF_SYSTEMS[self.system]}"

    @property
    def reserved(self) -> tuple[str, ...]:
        """LLVM's words for the registers that the system keeps to itself."""
        return ("reserve-x18",) if self.architecture == "aarch64" and self.system != "linux" else ()

    def __str__(self) -> str:
        return f"{self.architecture}-{self.system}-{self.level}"


@cache
def host_target() -> Target | None:
    """All that this machine can do, or the lower level in ONNXLOOM_LEVEL. None if no code can be made for it."""
    own = [
        name
        for name, level in LEVELS.items()
        if level.architecture == processor.architecture() and all(map(processor.has, level.needs))
    ]
    if not own or sys.maxsize < 2**32:
        return None
    if (level := os.environ.get("ONNXLOOM_LEVEL") or own[-1]) not in own:
        raise OnnxLoomError(f"ONNXLOOM_LEVEL is {quoted(level)}, and this processor can run {listed(own)}.")
    return Target(level, {"darwin": "macos", "win32": "windows"}.get(sys.platform, "linux"))
