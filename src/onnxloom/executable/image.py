"""Maps linked code into this process, for as long as something holds it."""

import ctypes
import mmap
import sys
from functools import cache

from onnxloom.errors import OnnxLoomError
from onnxloom.executable.format import Image

_PAGE_EXECUTE_READ = 0x20


class NoExecutableMemoryError(OnnxLoomError):
    """The system forbids code that was made at run time."""


class Functions:
    """The addresses of an executable's functions, and the `owner` of the memory that they stand in."""

    def __init__(self, addresses: list[int], owner: object) -> None:
        self.addresses, self.owner = addresses, owner
        self.table = (ctypes.c_int64 * len(addresses))(*addresses)


def mapped(image: Image) -> Functions:
    size = len(image.code)
    memory = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.write(image.code)
    for name, slot in image.imports.items():
        function = next(getattr(library, name) for library in _c_libraries() if hasattr(library, name))
        memory[slot : slot + 8] = bytes(ctypes.cast(function, ctypes.c_void_p))
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    if not _make_executable(ctypes.c_void_p(start), ctypes.c_size_t(size)):
        raise NoExecutableMemoryError("this process may not make memory executable")
    return Functions([start + offset for offset in image.functions], memory)


def check_executable_memory() -> None:
    """Finds out before any time is spent on compiling."""
    mapped(Image(b"\0", (), {}))


@cache
def _c_libraries() -> list[ctypes.CDLL]:
    return [ctypes.CDLL(name) for name in (("kernel32", "ucrtbase", "ntdll") if sys.platform == "win32" else [None])]


def _make_executable(start: ctypes.c_void_p, size: ctypes.c_size_t) -> bool:
    system = _c_libraries()[0]
    if sys.platform == "win32":
        return bool(system.VirtualProtect(start, size, _PAGE_EXECUTE_READ, ctypes.byref(ctypes.c_ulong())))
    if sys.platform == "darwin":
        system.sys_icache_invalidate(start, size)
    return system.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC) == 0
