"""Producer-consumer tiling: finds the nests that can run one after another on a strip of rows that stays in cache.

A group ends in a product, and takes in the nests whose results nothing else reads: attention's scores and Softmax,
a depthwise convolution with the pointwise ones after it, or the steps of Winograd's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnxloom.compiler.formulas import Axis, Buffer, Read, dense_strides, product, typical
from onnxloom.compiler.program import Program, Region
from onnxloom.compiler.statements import Block, Cut, Statement, Tiled, Write, walk
from onnxloom.dims import exact_quotient, is_nonnegative, substitute, symbols_of

MOST_OUTER_CUTS = 2
# Less stays in cache anyway.
_LEAST_PASSED_BYTES = 256 << 10
# Each strip reads all the weights again, so they must be small beside a cache, and beside what is passed on.
_MOST_WEIGHT_BYTES, _LEAST_PASSED_WEIGHTS = 640 << 10, 4
# Fewer are no layer's weights, and may join attention.
_LEAST_WEIGHT_BYTES = 4096


def tile(program: Program) -> Program:
    return program.map_regions(_tiled_region)


def _tiled_region(region: Region) -> Region:
    readers = defaultdict[Buffer, set[Statement]](set)
    for statement in walk(region):
        for buffer in statement.reads():
            readers[buffer].add(statement)

    def tiled(block: Block) -> Block:
        """A group stands where its last nest did."""
        finder, made = _Finder(block, region, readers), list[Statement]()
        for statement in reversed(block):
            if not isinstance(statement, Write):
                made.append(statement.map_blocks(tiled))
            elif statement not in finder.taken:
                made.append(finder.group_to(statement) or statement)
        return tuple(reversed(made))

    return region.map_blocks(tiled)


class _Finder:
    """The region takes the rows of its `row_symbol` in blocks by itself."""

    def __init__(self, block: Block, region: Region, readers: Mapping[Buffer, set[Statement]]) -> None:
        self.row_symbol, self.readers = region.row_symbol, readers
        self.taken = set[Write]()
        self.order = {write: number for number, write in enumerate(block) if isinstance(write, Write)}
        # The buffers that a group might pass on, by their writers.
        self.writers = {
            write.target: write
            for write in self.order
            if write.whole
            and write.target not in region.outputs
            and all(isinstance(reader, Write) for reader in readers.get(write.target, ()))
        }

    def group_to(self, last: Write) -> Tiled | None:
        # The first of three axes counts images or sentences, and is mostly 1.
        batch = last.axes[: len(last.axes) > 2]
        ones = dict.fromkeys((*symbols_of(*(axis.size for axis in batch)), self.row_symbol or ""), 1)

        def size_of(buffers: Iterable[Buffer]) -> int:
            return sum(typical(substitute(buffer.nbytes, ones)) for buffer in buffers)

        # Groups grow some times larger than what their last nest reads.
        if not last.reduced_axes or 8 * size_of(self._feeders([last])) < _LEAST_PASSED_BYTES:
            return None
        groups = (self._grown(last, axis) for axis in last.axes[len(batch) :] if self._may_lead(last, axis))
        least = ((group, max(_LEAST_PASSED_BYTES, _LEAST_PASSED_WEIGHTS * group.weight_bytes)) for group in groups)
        paying = (group for group, size in least if size_of(group.passed) >= size)
        best = max(
            paying,
            key=lambda group: (size_of(group.passed), len(group.outer), typical(group.rows[last].axis.size)),
            default=None,
        )
        self.taken.update(best.nests if best else ())
        return best

    def _feeders(self, nests: Sequence[Write]) -> Iterator[Buffer]:
        return (place.buffer for nest in nests for place in nest.loads if place.buffer in self.writers)

    def _may_lead(self, nest: Write, axis: Axis) -> bool:
        is_free = axis.size not in (0, 1) and self.row_symbol not in symbols_of(axis.size)
        return is_free and len(_summed(nest)) > 1 and _keeps_weights(nest, axis)

    def _grown(self, last: Write, axis: Axis) -> Tiled:
        shared, (first, *others) = _shared(last, axis), last.axes
        moving = (first, *(other for other in others if any(_moves(place, other) for place in shared)))
        outer = [{last: Cut(a, 1)} for a in moving if a.size != 1 and a is not axis and _keeps_weights(last, a)]
        group, tried = (
            Tiled(last.nodes, [last], {last: Cut(axis, 1)}, outer, *_sharing(last, axis), after=last.after),
            set[Buffer](),
        )
        while buffers := [buffer for buffer in self._feeders(group.nests) if buffer not in tried]:
            tried.add(buffer := max(buffers, key=lambda buffer: self.order[self.writers[buffer]]))
            if self.writers[buffer] not in self.taken:
                group = self._with(self.writers[buffer], group) or group
        return replace(group, outer=group.outer[:MOST_OUTER_CUTS])

    def _with(self, nest: Write, group: Tiled) -> Tiled | None:
        if (part := self._part_of(nest, group.rows)) is None:
            return None
        attends, weight_bytes = _sharing(nest, part.axis)
        attends, weight_bytes = attends or group.attends, weight_bytes + group.weight_bytes
        parts = ((cut, self._part_of(nest, cut)) for cut in group.outer)
        outer = [cut | {nest: own} for cut, own in parts if own and own.axis is not part.axis]
        # Heads are worth more than a mask that all of them share.
        loses_heads = attends and len(group.nests) > 1 and len(outer) < len(group.outer)
        if loses_heads or weight_bytes > (_LEAST_WEIGHT_BYTES if attends else _MOST_WEIGHT_BYTES):
            return None
        nodes, rows = tuple(dict.fromkeys(nest.nodes + group.nodes)), group.rows | {nest: part}
        return Tiled(nodes, [nest, *group.nests], rows, outer, attends, weight_bytes, after=group.after)

    def _part_of(self, nest: Write, cut: dict[Write, Cut]) -> Cut | None:
        """How the cut runs through a nest's result, if all its readers are in the cut and agree."""
        buffer = nest.target
        if not self.readers[buffer] <= cut.keys() or any(axis.size == 0 for axis in nest.axes):
            return None
        found = {_followed(load, own) for reader, own in cut.items() for load in reader.loads if load.buffer is buffer}
        if len(found) != 1 or (only := found.pop()) is None:
            return None
        part = Cut(nest.axes[only[0]], only[1])
        return part if _keeps_weights(nest, part.axis) else None


def _moves(place: Read, axis: Axis) -> bool:
    return any(axis in index.terms or not index.is_affine for index in place.indices)


def _summed(nest: Write) -> list[Read]:
    return [place for place in nest.loads if any(_moves(place, axis) for axis in nest.reduced_axes)]


def _shared(nest: Write, axis: Axis) -> list[Read]:
    """What the nest's sums read alike at all positions along `axis`."""
    return [] if axis.size == 1 else [place for place in _summed(nest) if not _moves(place, axis)]


def _sharing(nest: Write, axis: Axis) -> tuple[bool, int]:
    """Whether the rows along `axis` share data, and the bytes of the weights that they share."""
    buffers = {place.buffer for place in _shared(nest, axis)}
    return any(buffer.array is None for buffer in buffers), sum(s.array.nbytes for s in buffers if s.array is not None)


def _keeps_weights(nest: Write, axis: Axis) -> bool:
    """Weights are packed once, for all strips."""
    return not any(place.buffer.array is not None and _moves(place, axis) for place in _summed(nest))


def _followed(place: Read, part: Cut) -> tuple[int, int] | None:
    """The buffer's axis that a reader's part stays within, and its positions for each of the cut's."""
    if not all(index.is_affine for index in place.indices):
        return None
    if place.flat:
        return _followed_through_reshape(place, part)
    moved = [number for number, index in enumerate(place.indices) if part.axis in index.terms]
    if len(moved) != 1:
        return None
    index, size = place.indices[moved[0]], place.buffer.shape[moved[0]]
    step, inner = index.terms[part.axis], [axis for axis in index.axes if axis is not part.axis]
    steps = [step, *(index.terms[axis] for axis in inner)]
    if not all(isinstance(own, int) and own > 0 for own in steps) or not is_nonnegative(index.offset):
        return None
    reach = sum((index.terms[axis] * (axis.size - 1) for axis in inner), index.offset)
    fits = step * part.axis.size == size and is_nonnegative(step - 1 - reach)
    return (moved[0], typical(step) * part.factor) if fits else None


def _followed_through_reshape(place: Read, part: Cut) -> tuple[int, int] | None:
    axes, shape = reshaped_axes(place), place.buffer.shape
    if axes is None or part.axis not in axes:
        return None
    before = product(axis.size for axis in axes[: axes.index(part.axis)])
    for number, size in enumerate(shape):
        if size != 1 and product(shape[:number]) == before:
            factor = exact_quotient(size * part.factor, part.axis.size)
            return (number, factor) if isinstance(factor, int) else None
    return None


def reshaped_axes(place: Read) -> list[Axis] | None:
    """The axes of a flat read, outermost first, if it is the whole buffer in another shape."""
    (index,) = place.indices
    axes = sorted(index.axes, key=lambda axis: -typical(index.terms[axis]))
    sizes = [axis.size for axis in axes]
    is_dense = index.offset == 0 and dense_strides(sizes) == tuple(index.terms[axis] for axis in axes)
    return axes if is_dense and product(sizes) == product(place.buffer.shape) else None
