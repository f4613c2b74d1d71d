"""Joins ELF objects into one block that runs at any page, so that loading it takes no LLVM and no linker.

Kernels have code and constants, and call nothing but a few functions of the C library.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxloom.compiler.llvm.objects import object_file
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.targets.relocations import STUB_BYTES, STUB_SLOT, Relocations
from onnxloom.compiler.targets.target import Target
from onnxloom.executable.format import Image

_PROGRAM_BITS, _SYMBOLS, _RELOCATIONS = 1, 2, 4
_IN_MEMORY, _WRITABLE = 2, 1


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    applies_to: int
    alignment: int
    entry_size: int


def link(functions: Sequence[Code], target: Target) -> Image:
    assert target.abilities.relocations is not None
    linker = _Linker(target.abilities.relocations)
    for module in dict.fromkeys(code.module for code in functions):
        linker.add(object_file(module, target.platform.elf_triple))
    slots = {name: stub + STUB_SLOT for name, stub in linker.stubs.items()}
    return Image(bytes(linker.image), tuple(linker.symbols[code.symbol] for code in functions), slots)


def _sections_of(elf: bytes) -> list[_Section]:
    (start,) = struct.unpack_from("<Q", elf, 0x28)
    (count,) = struct.unpack_from("<H", elf, 0x3C)
    headers = elf[start : start + 64 * count]
    return [_Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", headers)]


class _Linker:
    def __init__(self, relocations: Relocations) -> None:
        self.relocations = relocations
        self.image = bytearray()
        self.symbols: dict[str, int] = {}
        self.stubs: dict[str, int] = {}

    def add(self, elf: bytes) -> None:
        sections = _sections_of(elf)
        contents = [elf[section.offset : section.offset + section.size] for section in sections]
        starts = {
            number: self._append(contents[number], section.alignment)
            for number, section in enumerate(sections)
            if section.kind == _PROGRAM_BITS and section.flags & (_IN_MEMORY | _WRITABLE) == _IN_MEMORY
        }
        table = next(number for number, section in enumerate(sections) if section.kind == _SYMBOLS)
        addresses = list(self._resolve_symbols(contents[table], contents[sections[table].link], starts))
        for section, content in zip(sections, contents, strict=True):
            if section.kind == _RELOCATIONS and section.applies_to in starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content):
                    address = addresses[symbol]
                    if address is None:
                        raise RuntimeError("a kernel refers to memory that can be written")
                    self.relocations.apply(self.image, kind, starts[section.applies_to] + offset, address + addend)

    def _resolve_symbols(self, table: bytes, names: bytes, starts: dict[int, int]) -> Iterator[int | None]:
        """Each symbol's offset in the image. An undefined one gets an import stub."""
        for name_start, _, _, section, value, _ in struct.iter_unpack("<IBBHQQ", table):
            name = names[name_start : names.index(0, name_start)].decode()
            if section in starts:
                self.symbols[name] = starts[section] + value
                yield self.symbols[name]
            elif name and not section:
                if name not in self.stubs:
                    self.stubs[name] = self._append(self.relocations.import_stub, STUB_BYTES)
                yield self.stubs[name]
            else:
                yield None

    def _append(self, data: bytes, alignment: int) -> int:
        self.image += bytes(-len(self.image) % max(alignment, 1)) + data
        return len(self.image) - len(data)
