"""What code is made for. Naming this machine's target needs no LLVM, so a warm start can do it."""

import os
import sys
from functools import cache
from typing import NamedTuple

from onnxloom.compiler.targets import processor
from onnxloom.compiler.targets.levels import LEVELS, Level, Platform
from onnxloom.errors import OnnxLoomError, listed, quoted

MATMUL_PRECISIONS = ("highest", "high")


class Target(NamedTuple):
    """`level` is a key of LEVELS, and `system` is a key of that level's platforms.

    `matmul_precision` is one of MATMUL_PRECISIONS, and says whether the code may multiply in int16.
    """

    level: str
    system: str
    matmul_precision: str = "highest"

    @property
    def abilities(self) -> Level:
        return LEVELS[self.level]

    @property
    def platform(self) -> Platform:
        return self.abilities.platforms[self.system]

    @property
    def architecture(self) -> str:
        return self.abilities.architecture

    @property
    def vector_bytes(self) -> int:
        return self.abilities.vector_bytes

    @property
    def vector_registers(self) -> int:
        return self.abilities.vector_registers

    def __str__(self) -> str:
        return f"{self.architecture}-{self.system}-{self.level}"


def checked_precision(matmul_precision: object) -> str:
    if not isinstance(matmul_precision, str) or matmul_precision not in MATMUL_PRECISIONS:
        raise OnnxLoomError(f"matmul_precision must be 'highest' or 'high', not {quoted(matmul_precision)}.")
    return matmul_precision


@cache
def host_target() -> Target | None:
    """All that this machine can do, or the lower level in ONNXLOOM_LEVEL. None if no code can be made for it."""
    runnable = [name for name, level in LEVELS.items() if _runs_here(level)]
    if not runnable:
        return None
    chosen = os.environ.get("ONNXLOOM_LEVEL") or runnable[-1]
    if chosen not in runnable:
        raise OnnxLoomError(f"ONNXLOOM_LEVEL is {quoted(chosen)}, and this processor can run {listed(runnable)}.")
    return Target(chosen, {"darwin": "macos", "win32": "windows"}.get(sys.platform, "linux"))


def _runs_here(level: Level) -> bool:
    """The architecture is that of this Python, which under emulation is not the machine's."""
    pointer_bytes = (sys.maxsize.bit_length() + 1) // 8
    return level.pointer_bytes == pointer_bytes and all(map(processor.has, (level.marker, *level.needs)))
