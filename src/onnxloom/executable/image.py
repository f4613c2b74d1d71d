"""Maps linked code into this process, for as long as something holds it."""

import ctypes
import mmap
import sys
import weakref
from functools import cache

from onnxloom.errors import OnnxLoomError
from onnxloom.executable.format import Image

_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20


class UnmappableError(OnnxLoomError):
    """The system forbids code that was made at run time, or lacks a function that the code calls."""


class Functions:
    """The addresses of an executable's functions, and the `owner` of the memory that they stand in."""

    def __init__(self, addresses: list[int], owner: object) -> None:
        self.addresses = addresses
        self.owner = owner
        self.table = (ctypes.c_int64 * len(addresses))(*addresses)


def mapped(image: Image) -> Functions:
    size = len(image.code)
    memory = _writable_pages(size)
    memory.raw = image.code
    for name, slot in image.imports.items():
        ctypes.c_void_p.from_buffer(memory, slot).value = _address_of(name)
    start = ctypes.addressof(memory)
    if not _make_executable(ctypes.c_void_p(start), ctypes.c_size_t(size)):
        raise UnmappableError("this process may not make memory executable")
    return Functions([start + offset for offset in image.functions], memory)


def check_executable_memory() -> None:
    """Finds out before any time is spent on compiling."""
    mapped(Image(b"\0", (), {}))


@cache
def _c_libraries() -> list[ctypes.CDLL]:
    if sys.platform == "win32":
        return [ctypes.CDLL(name) for name in ("kernel32", "ucrtbase", "ntdll")]
    return [ctypes.CDLL(None)]


def _address_of(name: str) -> int | None:
    for library in _c_libraries():
        try:
            return ctypes.cast(library[name], ctypes.c_void_p).value
        except AttributeError:
            continue
    raise UnmappableError(f"this system's C library has no function {name}")


def _writable_pages(size: int) -> "ctypes.Array[ctypes.c_char]":
    if sys.platform != "win32":
        return (ctypes.c_char * size).from_buffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    # On Windows, what mmap gives can never become executable.
    system = _c_libraries()[0]
    system.VirtualAlloc.restype = ctypes.c_void_p
    if not (start := system.VirtualAlloc(None, ctypes.c_size_t(size), _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)):
        raise MemoryError
    memory = (ctypes.c_char * size).from_address(start)
    release = weakref.finalize(memory, system.VirtualFree, ctypes.c_void_p(start), ctypes.c_size_t(0), _MEM_RELEASE)
    # Threads may still be running this code when Python exits.
    release.atexit = False
    return memory


def _make_executable(start: ctypes.c_void_p, size: ctypes.c_size_t) -> bool:
    system = _c_libraries()[0]
    if sys.platform == "win32":
        this_process = ctypes.c_void_p(-1)
        system.FlushInstructionCache(this_process, start, size)
        return bool(system.VirtualProtect(start, size, _PAGE_EXECUTE_READ, ctypes.byref(ctypes.c_ulong())))
    if sys.platform == "darwin":
        system.sys_icache_invalidate(start, size)
    return system.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC) == 0
