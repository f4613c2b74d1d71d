"""The processor that code is made for. Numba's variables choose it, so one setting serves all native code."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from onnxloom.compiler.targets.target import LEVELS, host_target


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.has("avx512bw") or self.triple.startswith(("aarch64", "arm64")) else 16


@cache
def processor() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    level = LEVELS[host_target().level]
    return Processor(llvm.get_process_triple(), level.cpu, ",".join(f"+{name}" for name in level.features))
