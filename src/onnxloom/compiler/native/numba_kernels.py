"""The fixed kernels, which are written for Numba. Their machine code is cached, so only a first run imports it."""

import hashlib
import importlib
from functools import cache, partial
from importlib import resources

from onnxloom.compiler.llvm.machine_code import function_address

_PACKAGE = "onnxloom.compiler.fixed"


@cache
def numba_kernel(module: str, factory: str, *settings: str | float) -> int:
    """The address of the kernel that `factory(*settings)` makes in a module of `compiler.fixed`."""
    return function_address(
        f"{_sources_digest()} {module} {factory} {settings}", partial(_llvm_of, module, factory, settings)
    )


@cache
def _sources_digest() -> str:
    files = sorted((file for file in resources.files(_PACKAGE).iterdir() if file.name.endswith(".py")), key=str)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _llvm_of(module: str, factory: str, settings: tuple[str | float, ...]) -> tuple[str, str]:
    kernel = getattr(importlib.import_module(f"{_PACKAGE}.{module}"), factory)(*settings)
    return kernel.inspect_llvm(), kernel.native_name
