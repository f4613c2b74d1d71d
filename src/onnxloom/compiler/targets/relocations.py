"""How each architecture writes an address into code, by the numbers of its ELF supplement."""

import struct
from collections.abc import Callable
from typing import NamedTuple

STUB_BYTES = 16
STUB_SLOT = 8

_X86_PC32, _X86_PLT32 = 2, 4
_ARM_PREL32, _ARM_PAGE, _ARM_JUMP, _ARM_CALL = 261, 275, 282, 283
# The low 12 bits of an address, in an addition or in a load of 2**n bytes.
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class Relocations(NamedTuple):
    """`import_stub` jumps to the address that the loader writes at STUB_SLOT.

    `apply` takes an image, the relocation's type, the offset to patch and the offset that it refers to.
    """

    import_stub: bytes
    apply: Callable[[bytearray, int, int, int], None]


def _relocate_x86_64(image: bytearray, kind: int, place: int, address: int) -> None:
    if kind not in (_X86_PC32, _X86_PLT32):
        raise RuntimeError(f"a kernel has a relocation of the unknown type {kind}")
    struct.pack_into("<i", image, place, address - place)


def _relocate_aarch64(image: bytearray, kind: int, place: int, address: int) -> None:
    if kind == _ARM_PREL32:
        struct.pack_into("<i", image, place, address - place)
        return
    if kind in (_ARM_JUMP, _ARM_CALL):
        bits = ((address - place) >> 2) & 0x3FFFFFF
    elif kind == _ARM_PAGE:
        pages = (address >> 12) - (place >> 12)
        bits = ((pages & 3) << 29) | (((pages >> 2) & 0x7FFFF) << 5)
    else:
        bits = ((address & 0xFFF) >> _ARM_LOW_BITS[kind]) << 10
    (instruction,) = struct.unpack_from("<I", image, place)
    struct.pack_into("<I", image, place, instruction | bits)


# jmp [rip + 2]
X86_64 = Relocations(b"\xff\x25\x02\0\0\0".ljust(STUB_BYTES, b"\0"), _relocate_x86_64)
# ldr x16, 8; br x16
AARCH64 = Relocations(struct.pack("<IIQ", 0x58000050, 0xD61F0200, 0), _relocate_aarch64)
