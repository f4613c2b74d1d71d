"""The arithmetic of sliding windows, shared by kernels, shape rules and gradients. Sizes are ints or symbolic."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from onnxloom.dims import maximum, minimum

# An int or a `dims.Dim`. A result is an int whenever the sizes put in are.
Size: TypeAlias = Any

_SAME = ("SAME_UPPER", "SAME_LOWER")


class Window(NamedTuple):
    """How a kernel slides along one axis. `before` and `after` are the explicit pads.

    One that `pools` is cut short, and not left out, if it exceeds the padded axis by less than a stride.
    """

    kernel: Size
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: Size = 0
    auto_pad: str = "NOTSET"
    ceil_mode: bool = False
    pools: bool = False

    @property
    def span(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def _rounds_down(self) -> bool:
        return self.auto_pad == "VALID" or not (self.ceil_mode or self.auto_pad in _SAME)

    @property
    def may_be_cut_short(self) -> bool:
        return self.pools and self._rounds_down and self.stride > 1 and self.room(1) < 0

    def room(self, size: Size) -> Size:
        """How far the kernel can slide along an axis of `size` with explicit pads."""
        return size + self.before + self.after - self.span

    def count(self, size: Size) -> Size:
        """How many windows fit on an axis of `size`. It is negative if the kernel is far too large."""
        if self.auto_pad in _SAME:
            return (size + self.stride - 1) // self.stride
        if self._rounds_down:
            room = self.room(size)
            count = room // self.stride + 1
            return maximum(count, minimum(room + self.stride, size, 1)) if self.may_be_cut_short else count
        # The last window may overhang the padding, but must not start in it.
        starts = size + self.before + min(self.after - self.span + self.stride, 0)
        return (starts + self.stride - 1) // self.stride

    def reach(self, count: Size) -> Size:
        """The length that `count` windows cover."""
        return (count - 1) * self.stride + self.span

    def padding(self, size: Size) -> tuple[Size, Size]:
        """The pads before and after an axis of `size`, with `auto_pad` resolved."""
        if self.auto_pad in _SAME:
            return self._split(self.reach(self.count(size)) - size)
        return self.before, self.after

    def transposed_size(self, count: Size, output_padding: int = 0) -> Size:
        """The length that a transposed convolution makes of `count` positions."""
        if self.auto_pad in _SAME:
            return count * self.stride
        return self.reach(count) + output_padding - self.before - self.after

    def transposed_padding(self, count: Size, output_padding: int = 0, size: Size | None = None) -> tuple[Size, Size]:
        """What a transposed convolution crops from each end. `size` is its explicit `output_shape`."""
        if size is None and self.auto_pad not in _SAME:
            return self.before, self.after
        size = self.transposed_size(count) if size is None else size
        return self._split(self.reach(count) + output_padding - size)

    def _split(self, total: Size) -> tuple[Size, Size]:
        total = maximum(total, 0)
        half = total // 2
        return (half, total - half) if self.auto_pad == "SAME_UPPER" else (total - half, half)


def make_windows(
    kernel_shape: Sequence[Size],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    pools: bool = False,
    **_other_attributes: Any,
) -> tuple[Window, ...]:
    """One window for each spatial axis, from a node's attributes. Raises ValueError if they do not fit."""
    rank = len(kernel_shape)
    if auto_pad not in ("NOTSET", "", "VALID", *_SAME):
        raise ValueError(f"{auto_pad!r} is not a value of auto_pad")
    if any(isinstance(size, int) and size < 1 for size in kernel_shape):
        raise ValueError(f"the kernel's shape {list(kernel_shape)} must be positive")
    strides = per_axis("strides", strides, rank, 1)
    dilations = per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", pads if auto_pad in ("NOTSET", "") else None, 2 * rank, 0)
    return tuple(
        Window(kernel, strides[axis], dilations[axis], pads[axis], pads[rank + axis], auto_pad, bool(ceil_mode), pools)
        for axis, kernel in enumerate(kernel_shape)
    )


def per_axis(name: str, values: Sequence[int] | None, length: int, least: int) -> Sequence[int]:
    """The attribute `name`, whose default is also its least value."""
    if not values:
        return (least,) * length
    if len(values) != length or min(values) < least:
        raise ValueError(f"{name} must be {length} numbers of at least {least}, not {list(values)}")
    return values
