"""The table of what each level of processor can do. The rest of the compiler asks a row, and never tests a name.

An ability that a row leaves out has a portable form, so a new target starts as a row with its triples alone.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.targets import relocations
from onnxloom.compiler.targets.relocations import Relocations
from onnxloom.values import DType


class Platform(NamedTuple):
    """An architecture under one operating system.

    `elf_triple` is for the ELF objects that a session links by itself, with the system's calling convention.
    `shipped_triple` and `zig_triple` are for libraries, and name the oldest version to run on.
    `reserved` has LLVM's features for the registers that the system keeps to itself.
    """

    elf_triple: str
    shipped_triple: str
    zig_triple: str
    wheel_tags: tuple[str, ...] = ()
    reserved: tuple[str, ...] = ()


class Pause(NamedTuple):
    """The intrinsic that marks a spin loop, and its int32 arguments."""

    intrinsic: str
    arguments: tuple[int, ...] = ()


class DotProduct(NamedTuple):
    """Multiplies the parts of each int32 lane and adds them up. The second operand's parts are signed.

    An intrinsic that `accumulates` takes the sum so far too. With no `intrinsic`, the portable form is used.
    """

    part: type
    intrinsic: str = ""
    accumulates: bool = False


class PairSum(NamedTuple):
    """Multiplies bytes, and adds each two neighbours into a saturating int16. It too may have no `intrinsic`."""

    intrinsic: str = ""


class LookupMethod(Enum):
    PERMUTE_ONE_REGISTER = auto()
    PERMUTE_TWO_REGISTERS = auto()
    SHUFFLE_BYTES = auto()


class TableLookup(NamedTuple):
    """Reads a table of at most `most_bytes` from registers, `lanes` entries at a time for each dtype.

    `intrinsic` is a template, which `targets.lookups` fills in.
    """

    method: LookupMethod
    intrinsic: str
    lanes: Mapping[DType, int]
    most_bytes: int


class Level(NamedTuple):
    """An instruction set. `cpu` and `features` are LLVM's words for it.

    `marker` is NumPy's name for a feature that the whole architecture has, and `needs` for those that the level adds.
    A session can run the code only if the level has a `marker` and `relocations`.
    `dot_product` is the quickest that is exact, and `int16_dot_product` one on int16s that beats float32.
    `vector_constraint` names a vector register in inline assembly.
    """

    architecture: str
    cpu: str
    platforms: Mapping[str, Platform]
    features: tuple[str, ...] = ()
    marker: str = ""
    needs: tuple[str, ...] = ()
    relocations: Relocations | None = None
    pointer_bytes: int = 8
    vector_bytes: int = 16
    vector_registers: int = 16
    pause: Pause | None = None
    unrolls_tiles: bool = True
    has_prefetch: bool = False
    has_inline_assembly: bool = False
    vector_constraint: str = ""
    converts_float16: bool = False
    rounds_to_integers: bool = False
    dot_product: DotProduct = DotProduct(np.int16)
    int16_dot_product: DotProduct | None = None
    pair_sum: PairSum | None = None
    table_lookup: TableLookup | None = None


_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

# The ELF triples for macOS name no system: for Linux, LLVM would call functions such as sincosf, which macOS lacks.
_SSE2 = Level(
    architecture="x86_64",
    cpu="x86-64",
    platforms={
        "linux": Platform(
            "x86_64-unknown-linux-gnu",
            "x86_64-unknown-linux-gnu",
            "x86_64-linux-gnu.2.17",
            wheel_tags=("manylinux2014_x86_64", "manylinux_2_17_x86_64"),
        ),
        "macos": Platform(
            "x86_64-unknown-unknown-elf",
            "x86_64-apple-macosx11.0",
            "x86_64-macos.11.0",
            wheel_tags=("macosx_11_0_x86_64",),
        ),
        "windows": Platform(
            "x86_64-pc-windows-msvc-elf",
            "x86_64-w64-windows-gnu",
            "x86_64-windows-gnu",
            wheel_tags=("win_amd64",),
        ),
    },
    marker="SSE2",
    relocations=relocations.X86_64,
    pause=Pause("llvm.x86.sse2.pause"),
    has_prefetch=True,
    has_inline_assembly=True,
    vector_constraint="v",
    rounds_to_integers=True,
    dot_product=DotProduct(np.int16, "llvm.x86.sse2.pmadd.wd"),
    int16_dot_product=DotProduct(np.int16, "llvm.x86.sse2.pmadd.wd"),
)
_AVX2 = _SSE2._replace(
    cpu="x86-64-v3",
    needs=("AVX2", "FMA3", "F16C"),
    vector_bytes=32,
    converts_float16=True,
    dot_product=DotProduct(np.int16, "llvm.x86.avx2.pmadd.wd"),
    int16_dot_product=DotProduct(np.int16, "llvm.x86.avx2.pmadd.wd"),
    pair_sum=PairSum("llvm.x86.avx2.pmadd.ub.sw"),
    table_lookup=TableLookup(LookupMethod.PERMUTE_ONE_REGISTER, "llvm.x86.avx2.permps", {_FLOAT32: 8}, 64),
)
# Without "fast-dpwssd", LLVM splits that instruction in two.
_AVX_VNNI = _AVX2._replace(
    features=("avxvnni", "fast-dpwssd"),
    needs=(*_AVX2.needs, "AVX_VNNI"),
    dot_product=DotProduct(np.uint8, "llvm.x86.avx512.vpdpbusd.256", accumulates=True),
    int16_dot_product=DotProduct(np.int16, "llvm.x86.avx512.vpdpwssd.256", accumulates=True),
    pair_sum=None,
)
_AVX512 = _AVX2._replace(
    cpu="x86-64-v4",
    needs=("AVX512_SKX",),
    vector_bytes=64,
    vector_registers=32,
    dot_product=DotProduct(np.int16, "llvm.x86.avx512.pmaddw.d.512"),
    int16_dot_product=DotProduct(np.int16, "llvm.x86.avx512.pmaddw.d.512"),
    pair_sum=PairSum("llvm.x86.avx512.pmaddubs.w.512"),
    table_lookup=TableLookup(
        LookupMethod.PERMUTE_TWO_REGISTERS,
        "llvm.x86.avx512.vpermi2var.p{precision}.512",
        {_FLOAT32: 16, _FLOAT64: 8},
        1024,
    ),
)
_AVX512_VNNI = _AVX512._replace(
    features=("avx512vnni", "fast-dpwssd"),
    needs=(*_AVX512.needs, "AVX512VNNI"),
    dot_product=DotProduct(np.uint8, "llvm.x86.avx512.vpdpbusd.512", accumulates=True),
    int16_dot_product=DotProduct(np.int16, "llvm.x86.avx512.vpdpwssd.512", accumulates=True),
    pair_sum=None,
)
_NEON = Level(
    architecture="aarch64",
    cpu="generic",
    platforms={
        "linux": Platform(
            "aarch64-unknown-linux-gnu",
            "aarch64-unknown-linux-gnu",
            "aarch64-linux-gnu.2.17",
            wheel_tags=("manylinux2014_aarch64", "manylinux_2_17_aarch64"),
        ),
        "macos": Platform(
            "aarch64-unknown-unknown-elf",
            "aarch64-apple-macosx11.0",
            "aarch64-macos.11.0",
            wheel_tags=("macosx_11_0_arm64",),
            reserved=("reserve-x18",),
        ),
        # Sessions only: nothing is shipped for it.
        "windows": Platform("aarch64-pc-windows-msvc-elf", "", "", reserved=("reserve-x18",)),
    },
    features=("neon",),
    marker="ASIMD",
    relocations=relocations.AARCH64,
    vector_registers=32,
    # `yield` does nothing on most cores, while `isb` holds one for some tens of cycles.
    pause=Pause("llvm.aarch64.isb", (15,)),
    has_prefetch=True,
    has_inline_assembly=True,
    vector_constraint="w",
    converts_float16=True,
    rounds_to_integers=True,
    table_lookup=TableLookup(LookupMethod.SHUFFLE_BYTES, "llvm.aarch64.neon.tbl{registers}.v16i8", {_FLOAT32: 16}, 128),
)
_NEON_DOT_PRODUCT = _NEON._replace(
    features=("neon", "dotprod"),
    needs=("ASIMDDP",),
    dot_product=DotProduct(np.int8, "llvm.aarch64.neon.sdot.v4i32.v16i8", accumulates=True),
)
_SIMD128 = Level(
    architecture="wasm32",
    cpu="generic",
    platforms={"web": Platform("wasm32-unknown-wasi", "wasm32-unknown-wasi", "wasm32-wasi")},
    features=("simd128",),
    pointer_bytes=4,
    # The engine assigns the registers. V8 loads all of a term's operands before it multiplies, so it spills a tile
    # that is unrolled, or that counts on all sixteen.
    vector_registers=11,
    unrolls_tiles=False,
    dot_product=DotProduct(np.int16, "llvm.wasm.dot"),
    table_lookup=TableLookup(LookupMethod.SHUFFLE_BYTES, "llvm.wasm.swizzle", {_FLOAT32: 16}, 64),
)
# It adds fused multiply-adds. Its dot product of bytes is exact only for seven bits, so it is not used.
_RELAXED_SIMD = _SIMD128._replace(features=("simd128", "relaxed-simd"))

# From the least to the most that a processor of each architecture can do.
LEVELS = {
    "baseline": _SSE2,
    "avx2": _AVX2,
    "avxvnni": _AVX_VNNI,
    "avx512": _AVX512,
    "avx512vnni": _AVX512_VNNI,
    "neon": _NEON,
    "dotprod": _NEON_DOT_PRODUCT,
    "simd128": _SIMD128,
    "relaxed": _RELAXED_SIMD,
}
# What nearly every server has. Naming an architecture alone means these, or else its lowest level.
ORDINARY_LEVELS = ("avx2", "dotprod")
