"""What the processor under this process can do, by NumPy's names for the features."""

import ctypes
from functools import cache

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from onnxloom.executable.format import Image
from onnxloom.executable.image import UnmappableError, mapped

# push rbx; mov eax, 7; mov ecx, 1; cpuid; pop rbx; ret
_CPUID_7_1 = bytes.fromhex("53 b807000000 b901000000 0fa2 5b c3")
_AVX_VNNI_BIT = 1 << 4


def has(feature: str) -> bool:
    if feature == "AVX_VNNI":
        # NumPy does not look for it.
        return has("AVX2") and _has_avx_vnni()
    return bool(__cpu_features__.get(feature))


@cache
def _has_avx_vnni() -> bool:
    try:
        functions = mapped(Image(_CPUID_7_1, (0,), {}))
    except UnmappableError:
        return False
    return bool(ctypes.CFUNCTYPE(ctypes.c_uint32)(functions.addresses[0])() & _AVX_VNNI_BIT)
