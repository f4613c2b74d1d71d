"""Finds the tiles of a 3 x 3 convolution whose pixels differ too much in magnitude, and computes those directly.

Images are padded to whole tiles, with channels innermost. A line of `magnitudes` holds, for each group, the upper
magnitude of every pixel and then the lower one. `lowering/uneven_tiles.py` says what those are.
"""

from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import FLOAT32, INT32, Value
from onnxloom.compiler.llvm.writer import Code, Integer, Variable, Writer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.target import Target

# In an even tile no upper magnitude is above this many times a lower one, nor so large that a step could overflow.
WIDEST_RATIO = 64
_LARGEST_MAGNITUDE = 2.0**88
# So many pixels, or results, have two sums each side by side. No tile and no line has fewer.
_TOGETHER = 4
_TAPS = 9
# Their products make one batch of a sum.
_BATCH_CHANNELS = 32
# Magnitudes are compared by their bits, which puts NaN above infinity.
_BITS = np.dtype(np.uint32)


def lanes_of(target: Target) -> int:
    return target.vector_bytes // FLOAT32.itemsize


@cache
def magnitudes_kernel(target: Target) -> Code:
    """Sums each pixel's absolute values, times the upper and the lower factors of their channels.

    Each vector of channels has a vector of either kind of factor. A group's last vector ends where its channels do.
    """
    writer = new_kernel(target)
    lanes = lanes_of(target)
    images, height, width, groups, depth = (argument(writer, position) for position in range(5))
    pixels, factors, magnitudes = (writer.pointer(argument(writer, position)) for position in range(5, 8))
    vectors = (depth + (lanes - 1)) / lanes
    channels = groups * depth
    with task_loop(writer, images * height) as line, writer.loop(0, width, _TOGETHER) as column:
        first = writer.integer(column).intrinsic("smin", width - _TOGETHER)
        with writer.loop(0, groups) as group:
            uppers, lowers = _new_sums(writer, lanes), _new_sums(writer, lanes)
            start = writer.element(pixels, FLOAT32, (line * width + first) * channels + depth * group)
            with writer.loop(0, vectors) as vector:
                own = writer.element(factors, FLOAT32, (vectors * group + vector) * (2 * lanes))
                upper, lower = (writer.load(own, FLOAT32, offset, lanes) for offset in (0, lanes))
                source = writer.element(start, FLOAT32, (depth - lanes).intrinsic("smin", vector * lanes))
                for pixel in range(_TOGETHER):
                    values = writer.load(source, FLOAT32, channels * pixel, lanes).intrinsic("fabs")
                    uppers[pixel].set(multiply_add(values, upper, uppers[pixel].get()))
                    lowers[pixel].set(multiply_add(values, lower, lowers[pixel].get()))
            place = (line * groups + group) * 2 * width + first
            writer.store(_totals(uppers), magnitudes, place)
            writer.store(_totals(lowers), magnitudes, place + width)
    writer.ret(GO_ON)
    return writer.compile()


class _Layer(NamedTuple):
    """The arguments of `mending_kernel`. `rows` and `columns` count the results that are kept of those in the tiles."""

    images: Value
    tiles_down: Value
    tiles_across: Value
    rows: Value
    columns: Value
    groups: Value
    depth: Value
    per_group: Value
    magnitudes: Value
    pixels: Value
    weights: Value
    results: Value


@cache
def mending_kernel(target: Target, side: int) -> Code:
    """Writes over the results of each uneven tile. The weights are as the model has them."""
    writer = new_kernel(target)
    words = [argument(writer, position) for position in range(len(_Layer._fields))]
    layer = _Layer(*words[:-4], *map(writer.pointer, words[-4:]))
    with task_loop(writer, layer.images * layer.tiles_down) as tile_row, writer.loop(0, layer.groups) as group:
        image = tile_row / layer.tiles_down
        top = tile_row.binary("rem", layer.tiles_down) * side
        with writer.loop(0, layer.tiles_across) as number:
            tile = _Tile(layer, side, image, top, writer.integer(number * side), writer.integer(group))
            with writer.when(~tile.is_even()):
                tile.convolve()
    writer.ret(GO_ON)
    return writer.compile()


class _Tile:
    """One group's part of the tile whose first result is at `top` and `left`."""

    def __init__(self, layer: _Layer, side: int, image: Value, top: Value, left: Value, group: Value) -> None:
        self.layer = layer
        self.side = side
        self.image = image
        self.top = top
        self.left = left
        self.group = group
        self.writer = image.writer
        self.lanes = lanes_of(image.writer.target)
        self.width = layer.tiles_across * side + 2
        self.first_line = image * (layer.tiles_down * side + 2) + top

    def is_even(self) -> Value:
        """Pixels of zeros, as padding is, are passed over. But a window of nothing else must give exactly 0."""
        writer, layer, side = self.writer, self.layer, self.side
        uppers, lowers = list[Value](), list[Value]()
        for row in range(side + 2):
            place = ((self.first_line + row) * layer.groups + self.group) * 2 * self.width
            line = writer.element(writer.element(layer.magnitudes, _BITS, place), _BITS, self.left)
            uppers += (writer.load(line, _BITS, shift, side) for shift in (0, 2))
            # Less one, a zero wraps around to the largest number.
            lowers.append(_least([writer.load(line, _BITS, self.width + shift, side) - 1 for shift in range(3)]))
        largest = reduce(lambda a, b: a.intrinsic("umax", b), uppers)
        for turn in (1, 2)[: side // 2]:
            largest = largest.intrinsic("umax", largest.shuffle(largest, [lane ^ turn for lane in range(side)]))
        peak = largest.bits_as(FLOAT32)
        is_kept = writer.vector(range(side), INT32) < (layer.columns - self.left).intrinsic("smin", side).cast(INT32)
        is_uneven = ~(peak < _LARGEST_MAGNITUDE)
        for row in range(side):
            least = (_least(lowers[row : row + 3]) + 1).bits_as(FLOAT32)
            is_uneven |= (peak > least * WIDEST_RATIO) & is_kept & (self.top + row < layer.rows)
        return ~is_uneven.any()

    def convolve(self) -> None:
        writer, layer = self.writer, self.layer
        windows = writer.scratch(FLOAT32, self.side**2 * _BATCH_CHANNELS * _TAPS)
        with writer.loop(0, layer.depth, _BATCH_CHANNELS) as number:
            first = writer.integer(number)
            count = (layer.depth - first).intrinsic("smin", _BATCH_CHANNELS)
            self._gather(windows, first, count)
            with writer.loop(0, layer.per_group, 2) as low, writer.loop(0, self.side**2, _TOGETHER) as result:
                # The last of an odd number of filters is taken twice.
                pair = (layer.per_group - 1).intrinsic("smin", low + 1), writer.integer(low)
                filters = [layer.per_group * self.group + own for own in pair]
                starts = [writer.element(layer.weights, FLOAT32, (f * layer.depth + first) * _TAPS) for f in filters]
                own_windows = writer.element(windows, FLOAT32, result * _BATCH_CHANNELS * _TAPS)
                self._add(self._products(own_windows, starts, count * _TAPS), result, filters, is_first=first < 1)

    def _gather(self, windows: Value, first: Value, count: Value) -> None:
        """Copies `count` channels of each result's window, in the order of a filter's weights."""
        writer, layer = self.writer, self.layer
        with writer.loop(0, self.side**2) as result, writer.loop(0, _TAPS) as tap:
            row, column = map(Value.__add__, _divmod(writer, result, self.side), _divmod(writer, tap, 3))
            pixel = (self.first_line + row) * self.width + self.left + column
            source = writer.element(layer.pixels, FLOAT32, (pixel * layer.groups + self.group) * layer.depth + first)
            target = writer.element(windows, FLOAT32, result * _BATCH_CHANNELS * _TAPS + tap)
            with writer.loop(0, count) as channel:
                writer.store(writer.load(source, FLOAT32, channel), target, channel * _TAPS)

    def _products(self, windows: Value, filters: Sequence[Value], terms: Value) -> list[Value]:
        """For each filter, a vector of its products with several windows."""
        writer, lanes = self.writer, self.lanes
        sums = [_new_sums(writer, lanes) for _ in filters]

        def add_terms(term: Integer, mask: Value | None = None) -> None:
            load = partial(writer.load, dtype=FLOAT32, lanes=lanes, mask=mask)
            weights = [load(own, index=term) for own in filters]
            start = writer.element(windows, FLOAT32, term)
            for result in range(_TOGETHER):
                values = load(start, index=result * _BATCH_CHANNELS * _TAPS)
                for own, weight in zip(sums, weights, strict=True):
                    own[result].set(multiply_add(values, weight, own[result].get()))

        rest = terms & (lanes - 1)
        with writer.loop(0, terms - rest, lanes) as term:
            add_terms(term)
        with writer.when(rest > 0):
            add_terms(terms - rest, writer.vector(range(lanes), INT32) < rest.cast(INT32))
        return [_totals(own) for own in sums]

    def _add(self, products: Sequence[Value], first: Integer, filters: Sequence[Value], *, is_first: Value) -> None:
        """Adds to the results from `first` on. The first batch takes the place of what they held."""
        writer, layer, side = self.writer, self.layer, self.side
        spilled = writer.scratch(FLOAT32, len(filters) * _TOGETHER)
        for number, vector in enumerate(products):
            writer.store(vector, spilled, number * _TOGETHER)
        with writer.loop(0, _TOGETHER) as lane:
            row, column = _divmod(writer, first + lane, side)
            line = self.image * layer.tiles_down * side + self.top + row
            pixel = line * layer.tiles_across * side + self.left + column
            target = writer.element(layer.results, FLOAT32, pixel * layer.groups * layer.per_group)
            before = [is_first.select(0, writer.load(target, FLOAT32, own)) for own in filters]
            for number, own in enumerate(filters):
                writer.store(before[number] + writer.load(spilled, FLOAT32, number * _TOGETHER + lane), target, own)


def _divmod(writer: Writer, number: Integer, divisor: int) -> tuple[Value, Value]:
    return writer.integer(number) / divisor, writer.integer(number).binary("rem", divisor)


def _least(vectors: Sequence[Value]) -> Value:
    return reduce(lambda a, b: a.intrinsic("umin", b), vectors)


def _new_sums(writer: Writer, lanes: int) -> list[Variable]:
    return [writer.variable(writer.constant(0, FLOAT32).splat(lanes)) for _ in range(_TOGETHER)]


def _totals(sums: Sequence[Variable]) -> Value:
    """A vector with a lane for each of the sums."""
    vectors = [own.get() for own in sums]
    while (lanes := vectors[0].lanes) > _TOGETHER:
        vectors = [vector.part(0, lanes // 2) + vector.part(lanes // 2, lanes // 2) for vector in vectors]
    evens, odds = range(0, 2 * _TOGETHER, 2), range(1, 2 * _TOGETHER, 2)
    while len(vectors) > 1:
        vectors = [a.shuffle(b, evens) + a.shuffle(b, odds) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]
