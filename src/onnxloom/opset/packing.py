"""How Pack and Unpack lay codes out in words."""

from typing import Any, NamedTuple

_LARGEST_GROUP = 2**63 - 1


class Packing(NamedTuple):
    """`group_size` codes are the digits of one number in base `radix`, which is stored in `width` bits."""

    radix: int
    group_size: int

    @property
    def width(self) -> int:
        return (self.radix**self.group_size - 1).bit_length()

    def groups(self, codes: Any) -> Any:
        return (codes + self.group_size - 1) // self.group_size

    def words(self, codes: Any, word_bits: int) -> Any:
        """The words that hold a row of `codes` codes, a count that may be symbolic."""
        return (self.groups(codes) * self.width + word_bits - 1) // word_bits


def packing_of(bits: int | None, radix: int | None, group_size: int | None) -> Packing:
    if bits is not None and 1 <= bits <= 8 and radix is None and group_size is None:
        return Packing(2**bits, 1)
    if bits is not None or radix is None or group_size is None:
        raise ValueError("it needs either bits from 1 to 8, or both radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 64 and radix**group_size <= _LARGEST_GROUP):
        raise ValueError(f"groups of {group_size} codes in radix {radix} are out of range")
    return Packing(radix, group_size)
