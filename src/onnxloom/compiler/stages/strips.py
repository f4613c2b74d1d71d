"""Schedules a tiled group for one strip, and makes the one call that runs it on all of them."""

from collections.abc import Mapping
from dataclasses import replace

from onnxloom.compiler.formulas import (
    NONE_SKIPPED,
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
from onnxloom.compiler.kernels import Height, Kernel, KernelCall, Pointer, Strips, last_of
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.loops.calls import calls_for_one_query, calls_of
from onnxloom.compiler.routines.strips import (
    StripArgument,
    StripCall,
    StripGrid,
    for_each_thread,
    run_strips,
    strip_words,
)
from onnxloom.compiler.stages.int16_attention import FEWEST_QUERIES, int16_forms_of
from onnxloom.compiler.stages.slots import assign_slots
from onnxloom.compiler.stages.tile import MOST_OUTER_CUTS, reshaped_axes
from onnxloom.compiler.stages.triangles import stopping_early, triangle_of
from onnxloom.compiler.statements import Tiled, Write
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Size, maximum, minimum, substitute, symbol, symbols_of
from onnxloom.dims.algebra import is_never_one

# Whole vectors and whole tiles of any common size.
TILED_ROWS = 24
# The first position of a strip on each cut.
_STARTS = tuple(f"#start{number}" for number in range(MOST_OUTER_CUTS + 1))
_VARYING = (*_STARTS, *NONE_SKIPPED)
_STRIP_BYTES = 384 << 10


def strip_kernel(group: Tiled, target: Target, row_symbol: str | None, heights: dict[Height, str]) -> Kernel:
    """`heights` gets a symbol for the rows of a strip, unless an earlier group's will do."""
    last = group.nests[-1]
    rows = group.rows[last].axis.size
    counts = [cut[last].axis.size for cut in group.outer]
    row_bytes = sum((_strip_buffer(group, nest, 1).nbytes for nest in group.nests[:-1]), 0)
    unit = TILED_ROWS if group.attends else 1
    height = Height(rows, product(counts), row_bytes, _STRIP_BYTES + group.weight_bytes, unit)
    name = heights.setdefault(height, f"#strip{len(heights)}")
    buffers = {nest.target: _strip_buffer(group, nest, symbol(name)) for nest in group.nests[:-1]}
    for scores in _scores_of_a_decoder(group):
        buffers[scores].innermost = len(scores.shape) - 1
    triangle, calls = triangle_of(group), list[KernelCall]()
    int16_forms = int16_forms_of(group)
    for nest in group.nests:
        strip = _strip_of(group, nest, name, buffers)
        strip = strip if triangle is None else stopping_early(strip, nest, group)
        form = int16_forms.get(nest)
        writes = form(strip, strip.axes[nest.axes.index(group.rows[nest].axis)], target) if form else []
        # These come first, since they need the keys innermost, and a buffer's first writer lays it out.
        on_int16 = [call for write in writes for call in calls_of(write, target, None)]
        own = list(calls_of(strip, target, row_symbol, nest))
        if nest is last and group.attends and len(own) == 1 and own[0].skipped == 0 and not is_never_one(rows):
            own = _or_for_one_query(own[0], calls_for_one_query(strip, target), rows)
        calls += _or_for_many_queries(own, on_int16, rows) if on_int16 else own
    encoder = _Encoder(name, rows, calls, {buffer for call in calls for buffer in call.written} - {last.target})
    grid = StripGrid(rows, symbol(name), *counts)
    if triangle is not None:
        grid = grid._replace(columns=triangle.shape[-1], diagonal=triangle.diagonal or 0)
    words = tuple(strip_words(grid, [*map(encoder.strip_call, calls)]))
    # The heaviest call stands for them all, which keeps the formula short.
    heaviest = max((call.work for call in calls), key=typical)
    times = round(sum(typical(call.work) for call in calls) / max(typical(heaviest), 1))
    work = substitute(heaviest, {name: rows, **NONE_SKIPPED}) * times * product(counts)
    call = KernelCall(run_strips(target), words, (last.target, *encoder.slots), work, divisible=True)
    return Kernel(group.nodes, "tiled", last.target, (call,), Strips(name, height, tuple(calls)), after=group.after)


def _scores_of_a_decoder(group: Tiled) -> list[Buffer]:
    """Those of a sequence with more keys than its own. It is mostly one query, which would fill one lane of many."""
    last = group.nests[-1]
    queries, keys = group.rows[last].axis.size, last.reduced_axes[-1].size
    if not group.attends or len(symbols_of(queries)) != 1 or is_never_one(queries) or queries == keys:
        return []
    return [buffer for buffer in group.passed if buffer.shape[-2:] == (queries, keys)]


def _or_for_one_query(for_many: KernelCall, for_one: list[KernelCall], rows: Size) -> list[KernelCall]:
    """A tile of one row would go through a decoder's cache once for each head and each few columns."""
    are_many = minimum(rows // 2, 1)
    calls = [for_many._replace(skipped=1 - are_many), *(call._replace(skipped=are_many) for call in for_one)]
    return [call for call in calls if call.skipped != 1]


def _or_for_many_queries(on_floats: list[KernelCall], on_int16: list[KernelCall], rows: Size) -> list[KernelCall]:
    uses_int16 = minimum(rows // FEWEST_QUERIES, 1)
    choices = (on_floats, uses_int16), (on_int16, 1 - uses_int16)
    return [
        call._replace(skipped=maximum(call.skipped, skipped))
        for calls, skipped in choices
        if skipped != 1
        for call in calls
    ]


def _narrowed(group: Tiled, nest: Write, height: Size) -> dict[Axis, Axis]:
    """Each of the nest's axes as it is in a strip."""
    sizes: dict[Axis, Size] = {cut[nest].axis: cut[nest].factor for cut in group.outer}
    sizes[group.rows[nest].axis] = group.rows[nest].factor * height
    return {axis: Axis(sizes[axis]) if axis in sizes else axis for axis in nest.axes}


def _strip_buffer(group: Tiled, nest: Write, height: Size) -> Buffer:
    return replace(nest.target, shape=tuple(axis.size for axis in _narrowed(group, nest, height).values()))


def _strip_of(group: Tiled, nest: Write, height: str, buffers: Mapping[Buffer, Buffer]) -> Write:
    """`buffers` has the strip's own for those that are passed on."""
    axes = _narrowed(group, nest, symbol(height))
    cuts = (*zip(group.outer, _STARTS, strict=False), (group.rows, _STARTS[-1]))
    starts = {cut[nest].axis: symbol(start) * cut[nest].factor for cut, start in cuts}
    return replace(nest.rewritten(_InStrip(axes, starts, buffers)), axes=tuple(axes.values()))


class _InStrip(Substitution):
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
    """Makes the calls of `run_strips`. Each thread has a copy of the memory that holds what is `passed` on."""

    def __init__(self, height: str, rows: Size, calls: list[KernelCall], passed: set[Buffer]) -> None:
        self._height, self._rows = height, rows
        used = [[buffer for buffer in call.buffers if buffer in passed] for call in calls]
        lasting = [buffer for call, own in zip(calls, used, strict=True) if not self._moves(call) for buffer in own]
        slot_of, sizes = assign_slots([lasting, *used, lasting], (), ())
        self.slots = [for_each_thread(maximum(*own)) for own in sizes]
        self._slot_of = {buffer: self.slots[number] for buffer, number in slot_of.items()}

    def _moves(self, call: KernelCall) -> bool:
        sizes = (_size_of(item) for item in call.arguments)
        return not symbols_of(*sizes).isdisjoint((self._height, _STARTS[-1], *NONE_SKIPPED))

    def strip_call(self, call: KernelCall) -> StripCall:
        # How many rows there are in all picks the kernel, so that a strip's height changes no bit.
        skipped = substitute(call.skipped, {self._height: self._rows, **NONE_SKIPPED})
        return StripCall(call.kernel, [*map(self._argument, call.arguments)], skipped, self._moves(call))

    def _argument(self, item: Pointer | Size | Code) -> StripArgument:
        size = _size_of(item)
        unit = item.buffer.dtype.itemsize if isinstance(item, Pointer) else 1
        first = substitute(size, dict.fromkeys(_VARYING, 0))
        ends = [substitute(size, {name: int(name == own) for name in _VARYING}) for own in _VARYING]
        ends.append(substitute(first, {self._height: symbol(last_of(self._height))}))
        gains = [(end - first) * unit for end in ends]
        if not isinstance(item, Pointer):
            return StripArgument(first, *gains)
        if (slot := self._slot_of.get(item.buffer)) is None:
            return StripArgument(Pointer(item.buffer, first), *gains)
        return StripArgument(Pointer(slot, first * unit), *gains)._replace(with_thread=slot.shape[1])


def _size_of(argument: Pointer | Size | Code) -> Size:
    assert not isinstance(argument, Code)
    return argument.offset if isinstance(argument, Pointer) else argument
