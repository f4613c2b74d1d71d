"""Schedules a chain for one band, and makes the one call that runs it on all of them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from onnxloom.compiler.formulas import (
    Axis,
    Buffer,
    Index,
    Read,
    Substitution,
    dense_strides,
    flat_index,
    product,
    typical,
)
from onnxloom.compiler.llvm.values import UINT8
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.loops.chains import MOST_OUTER_CUTS, Chain, reshaped_axes
from onnxloom.compiler.loops.fusion import Fused
from onnxloom.compiler.loops.schedule import KernelCall, Pointer, schedule
from onnxloom.compiler.routines.bands import MOST_ARGUMENTS, run_bands
from onnxloom.compiler.slots import assign_slots
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Size, maximum, substitute, symbol, symbols_of
from onnxloom.executable.arenas import CACHE_LINE

THREADS = "#threads"
# Whole vectors and whole tiles of any common size.
TILED_ROWS = 24
# The first position of a band on each cut.
_STARTS = tuple(f"#start{number}" for number in range(MOST_OUTER_CUTS + 1))
_BAND_BYTES = 384 << 10


class Height(NamedTuple):
    """What decides how many of `rows` a band takes, in multiples of `unit`. The outer cuts make `others` of each."""

    rows: Size
    others: Size
    row_bytes: Size
    budget: int
    unit: int


def last_of(height: str) -> str:
    return f"{height} at the end"


def banded_call(chain: Chain, target: Target, row_symbol: str | None, heights: dict[Height, str]) -> KernelCall:
    """`heights` gets a symbol for the rows of a band, unless an earlier chain's will do."""
    last = chain.kernels[-1]
    rows, counts = chain.rows[last].axis.size, [cut[last].axis.size for cut in chain.outer]
    row_bytes = sum((_band_buffer(chain, kernel, 1).nbytes for kernel in chain.kernels[:-1]), 0)
    budget, unit = _BAND_BYTES + chain.weight_bytes, TILED_ROWS if chain.attends else 1
    name = heights.setdefault(Height(rows, product(counts), row_bytes, budget, unit), f"#band{len(heights)}")
    buffers = {kernel.write.target: _band_buffer(chain, kernel, symbol(name)) for kernel in chain.kernels[:-1]}
    calls = [call for k in chain.kernels for call in schedule(_band_of(chain, k, name, buffers), target, row_symbol, k)]
    assert all(len(call.arguments) <= MOST_ARGUMENTS for call in calls)
    encoder = _Encoder(name, rows, calls, {buffer for call in calls for buffer in call.written} - {last.write.target})
    head = *counts, *[1] * (MOST_OUTER_CUTS - len(counts)), rows, symbol(name), len(calls)
    words = (word for call in calls for word in encoder.words(call))
    # The formula of the sum could grow too long.
    heaviest, total = max((call.work for call in calls), key=typical), sum(typical(call.work) for call in calls)
    work = substitute(heaviest, {name: rows}) * round(total / max(typical(heaviest), 1)) * product(counts)
    return KernelCall(run_bands(target), (*head, *words), (last.write.target,), work, divisible=True)


def _narrowed(chain: Chain, kernel: Fused, height: Size) -> dict[Axis, Axis]:
    """Each of the kernel's axes as it is in a band."""
    sizes: dict[Axis, Size] = {cut[kernel].axis: cut[kernel].factor for cut in chain.outer}
    sizes[chain.rows[kernel].axis] = chain.rows[kernel].factor * height
    return {axis: Axis(sizes[axis]) if axis in sizes else axis for axis in kernel.write.axes}


def _band_buffer(chain: Chain, kernel: Fused, height: Size) -> Buffer:
    return replace(kernel.write.target, shape=tuple(axis.size for axis in _narrowed(chain, kernel, height).values()))


def _band_of(chain: Chain, kernel: Fused, height: str, buffers: Mapping[Buffer, Buffer]) -> Fused:
    """`buffers` has the band's own for those that are passed on."""
    axes = _narrowed(chain, kernel, symbol(height))
    cuts = (*zip(chain.outer, _STARTS, strict=False), (chain.rows, _STARTS[-1]))
    starts = {cut[kernel].axis: symbol(start) * cut[kernel].factor for cut, start in cuts}
    write = kernel.write.rewritten(_InBand(axes, starts, buffers))
    return replace(kernel, write=replace(write, axes=tuple(axes.values())))


class _InBand(Substitution):
    def __init__(
        self, axes: Mapping[Axis, Axis], starts: Mapping[Axis, Size], buffers: Mapping[Buffer, Buffer]
    ) -> None:
        super().__init__({axis: Index.of(axes[axis]) + start for axis, start in starts.items()})
        self._axes, self._buffers = axes, buffers
        self._within = Substitution({axis: Index.of(axes[axis]) for axis in starts})

    def element(self, place: Read) -> Read:
        if place.buffer not in self._buffers:
            return super().element(place)
        if not place.flat:
            return self._within.element(place._replace(buffer=self._buffers[place.buffer]))
        axes = [self._axes.get(axis, axis) for axis in reshaped_axes(place) or ()]
        index = flat_index([*map(Index.of, axes)], dense_strides([axis.size for axis in axes]))
        return Read(self._buffers[place.buffer], (index,), flat=True)


class _Encoder:
    """Writes the words of `run_bands`. Each thread has a copy of the memory that holds what is `passed` on."""

    def __init__(self, height: str, rows: Size, calls: list[KernelCall], passed: set[Buffer]) -> None:
        self._height, self._rows = height, rows
        used = [[buffer for buffer in call.buffers if buffer in passed] for call in calls]
        lasting = [buffer for call, own in zip(calls, used, strict=True) if not self._moves(call) for buffer in own]
        slot_of, sizes = assign_slots([lasting, *used, lasting], (), ())
        lines = ((maximum(*own) + (CACHE_LINE - 1)) // CACHE_LINE for own in sizes)
        slots = [Buffer(UINT8, (symbol(THREADS), count * CACHE_LINE), dense=True) for count in lines]
        self._slots = {buffer: slots[number] for buffer, number in slot_of.items()}

    def _moves(self, call: KernelCall) -> bool:
        """Otherwise it prepares what all rows share, as a copy of the keys does."""
        sizes = (_size_of(item) for item in call.arguments)
        return not symbols_of(*sizes).isdisjoint((self._height, _STARTS[-1]))

    def words(self, call: KernelCall) -> Iterator[Pointer | Size | Code]:
        # How many rows there are in all picks the kernel, so that a band's height changes no bit.
        skipped = substitute(call.skipped, {self._height: self._rows})
        yield from (call.kernel, len(call.arguments), skipped, int(self._moves(call)))
        for item in call.arguments:
            size, unit = _size_of(item), item.buffer.dtype.itemsize if isinstance(item, Pointer) else 1
            first = substitute(size, dict.fromkeys(_STARTS, 0))
            steps = (substitute(size, {start: int(start == own) for start in _STARTS}) - first for own in _STARTS)
            slot = self._slots.get(item.buffer) if isinstance(item, Pointer) else None
            if isinstance(item, Pointer):
                yield Pointer(item.buffer, first) if slot is None else Pointer(slot, first * unit)
            else:
                yield first
            yield from (step * unit for step in steps)
            yield (substitute(first, {self._height: symbol(last_of(self._height))}) - first) * unit
            yield 0 if slot is None else slot.shape[1]


def _size_of(argument: Pointer | Size | Code) -> Size:
    assert not isinstance(argument, Code)
    return argument.offset if isinstance(argument, Pointer) else argument
