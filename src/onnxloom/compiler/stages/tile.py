"""Producer-consumer tiling: finds the nests that can run one after another on a strip of rows that stays in cache.

A group ends in a product, and takes in the nests whose results nothing else reads: attention's scores and Softmax,
a depthwise convolution with the pointwise ones after it, or the steps of Winograd's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnxloom.compiler.formulas import Axis, Buffer, Read, dense_strides, product, typical
from onnxloom.compiler.loops.tiling import SMALL_WEIGHTS
from onnxloom.compiler.program import Program, Region
from onnxloom.compiler.statements import Block, Cut, Statement, Tiled, Write, walk
from onnxloom.dims import exact_quotient, is_nonnegative, symbols_of
from onnxloom.dims.dim import terms_of

MOST_OUTER_CUTS = 2
# Less stays in cache anyway.
_LEAST_PASSED_BYTES = 256 << 10
# Each strip reads all the weights again, so they must be small beside a cache, and beside what is passed on.
_MOST_WEIGHT_BYTES = 640 << 10
_LEAST_PASSED_WEIGHTS = 4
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
        finder = _GroupFinder(block, region, readers)
        made = list[Statement]()
        for statement in reversed(block):
            if not isinstance(statement, Write):
                made.append(statement.map_blocks(tiled))
            elif statement not in finder.taken:
                made.append(finder.group_to(statement) or statement)
        return tuple(reversed(made))

    return region.map_blocks(tiled)


class _GroupFinder:
    """The region takes the rows of its `row_symbol` in blocks by itself."""

    def __init__(self, block: Block, region: Region, readers: Mapping[Buffer, set[Statement]]) -> None:
        self.row_symbol = region.row_symbol
        self.readers = readers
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
        """The group that ends in `last` and keeps the most bytes in cache, if any is worth making."""
        # The first of three axes counts images or sentences, and is mostly 1.
        batch = last.axes[:1] if len(last.axes) > 2 else ()
        factors = (atom.name for axis in batch for atoms, _ in terms_of(axis.size) for atom in atoms)
        ones = frozenset(filter(None, (*factors, self.row_symbol)))

        def size_of(buffers: Iterable[Buffer]) -> int:
            return sum(typical(buffer.nbytes, ones) for buffer in buffers)

        def pays(group: Tiled) -> bool:
            return size_of(group.passed) >= max(_LEAST_PASSED_BYTES, _LEAST_PASSED_WEIGHTS * group.weight_bytes)

        def merit(group: Tiled) -> tuple[int, int, int]:
            return size_of(group.passed), len(group.outer), typical(group.rows[last].axis.size)

        # Groups grow some times larger than what their last nest reads.
        if not last.reduced_axes or 8 * size_of(self._intermediates([last])) < _LEAST_PASSED_BYTES:
            return None
        groups = (self._grow(last, axis) for axis in last.axes[len(batch) :] if self._can_tile(last, axis))
        best = max(filter(pays, groups), key=merit, default=None)
        if best is not None:
            self.taken.update(best.nests)
        return best

    def _intermediates(self, nests: Sequence[Write]) -> Iterator[Buffer]:
        return (load.buffer for nest in nests for load in nest.loads if load.buffer in self.writers)

    def _can_tile(self, nest: Write, axis: Axis) -> bool:
        is_free = axis.size not in (0, 1) and self.row_symbol not in symbols_of(axis.size)
        return is_free and len(_reduced_loads(nest)) > 1 and _keeps_weights(nest, axis)

    def _grow(self, last: Write, axis: Axis) -> Tiled:
        """Tiles the consumer along `axis`, and takes in its producers, the latest first."""
        group = _group_of_one(last, axis)
        tried = set[Buffer]()
        while untried := [buffer for buffer in self._intermediates(group.nests) if buffer not in tried]:
            producer = max((self.writers[buffer] for buffer in untried), key=self.order.__getitem__)
            tried.add(producer.target)
            if producer not in self.taken:
                group = self._with_producer(producer, group) or group
        # A product of matrices keeps two axes for its register tiles.
        spare_axes = sum(own.size != 1 for own in last.axes) - 2
        return replace(group, outer=group.outer[: min(max(spare_axes, 1), MOST_OUTER_CUTS)])

    def _with_producer(self, nest: Write, group: Tiled) -> Tiled | None:
        row_cut = self._producer_cut(nest, group.rows)
        if row_cut is None:
            return None
        attends, weight_bytes = _reuse(nest, row_cut.axis)
        attends = attends or group.attends
        weight_bytes += group.weight_bytes
        outer = []
        for cuts in group.outer:
            cut = self._producer_cut(nest, cuts)
            if cut is not None and cut.axis is not row_cut.axis:
                outer.append(cuts | {nest: cut})
        # Heads are worth more than a mask that all of them share.
        loses_heads = attends and len(group.nests) > 1 and len(outer) < len(group.outer)
        most_weight_bytes = _LEAST_WEIGHT_BYTES if attends else _MOST_WEIGHT_BYTES
        if loses_heads or weight_bytes > most_weight_bytes:
            return None
        nodes = tuple(dict.fromkeys(nest.nodes + group.nodes))
        rows = group.rows | {nest: row_cut}
        return Tiled(nodes, [nest, *group.nests], rows, outer, attends, weight_bytes, after=group.after)

    def _producer_cut(self, nest: Write, cuts: dict[Write, Cut]) -> Cut | None:
        """Propagates the consumers' `cuts` back to a producer, if all its consumers have one and they agree."""
        buffer = nest.target
        if not self.readers[buffer] <= cuts.keys() or any(axis.size == 0 for axis in nest.axes):
            return None
        found = {
            _cut_of_load(load, cut) for reader, cut in cuts.items() for load in reader.loads if load.buffer is buffer
        }
        agreed = found.pop() if len(found) == 1 else None
        if agreed is None:
            return None
        number, factor = agreed
        return Cut(nest.axes[number], factor) if _keeps_weights(nest, nest.axes[number]) else None


def _group_of_one(nest: Write, axis: Axis) -> Tiled:
    """Its outer cuts are the first axis, and those that pick other reused data, as a head picks its keys."""
    reused = _reused_loads(nest, axis)
    outer = []
    for other in nest.axes:
        is_wanted = other is nest.axes[0] or any(_depends_on(load, other) for load in reused)
        if is_wanted and other.size != 1 and other is not axis and _keeps_weights(nest, other):
            outer.append({nest: Cut(other, 1)})
    attends, weight_bytes = _reuse(nest, axis)
    return Tiled(nest.nodes, [nest], {nest: Cut(axis, 1)}, outer, attends, weight_bytes, after=nest.after)


def _depends_on(load: Read, axis: Axis) -> bool:
    return any(axis in index.terms or not index.is_affine for index in load.indices)


def _reduced_loads(nest: Write) -> list[Read]:
    return [load for load in nest.loads if any(_depends_on(load, axis) for axis in nest.reduced_axes)]


def _reused_loads(nest: Write, axis: Axis) -> list[Read]:
    """The loads of the nest's reduction that are invariant along `axis`."""
    return [] if axis.size == 1 else [load for load in _reduced_loads(nest) if not _depends_on(load, axis)]


def _reuse(nest: Write, axis: Axis) -> tuple[bool, int]:
    """Whether the rows along `axis` share data, and the bytes of the weights that they share."""
    buffers = {load.buffer for load in _reused_loads(nest, axis)}
    weights = [buffer.array for buffer in buffers if buffer.array is not None]
    return len(weights) < len(buffers), sum(array.nbytes for array in weights)


def _keeps_weights(nest: Write, axis: Axis) -> bool:
    """Weights are packed once, for all strips. Each strip would pack anew those that are fed."""
    if any(_is_fed_matrix(load.buffer) for load in _reduced_loads(nest)):
        return False
    return not any(load.buffer.array is not None and _depends_on(load, axis) for load in _reduced_loads(nest))


def _is_fed_matrix(buffer: Buffer) -> bool:
    is_fixed = len(buffer.shape) == 2 and isinstance(buffer.nbytes, int)
    return buffer.array is None and is_fixed and typical(buffer.nbytes) > SMALL_WEIGHTS


def _cut_of_load(load: Read, cut: Cut) -> tuple[int, int] | None:
    """The axis of the loaded buffer that a consumer's cut runs across, and its positions for each of the cut's."""
    if not all(index.is_affine for index in load.indices):
        return None
    if load.flat:
        return _cut_of_load_through_reshape(load, cut)
    moved = [number for number, index in enumerate(load.indices) if cut.axis in index.terms]
    if len(moved) != 1:
        return None
    index = load.indices[moved[0]]
    size = load.buffer.shape[moved[0]]
    step = index.terms[cut.axis]
    inner = [axis for axis in index.axes if axis is not cut.axis]
    steps = [step, *(index.terms[axis] for axis in inner)]
    if not all(isinstance(own, int) and own > 0 for own in steps) or not is_nonnegative(index.offset):
        return None
    # Strips have no halo: what one position reads must end before the next one's starts.
    reach = sum((index.terms[axis] * (axis.size - 1) for axis in inner), index.offset)
    fits = step * cut.axis.size == size and is_nonnegative(step - 1 - reach)
    return (moved[0], typical(step) * cut.factor) if fits else None


def _cut_of_load_through_reshape(load: Read, cut: Cut) -> tuple[int, int] | None:
    axes = reshaped_axes(load)
    shape = load.buffer.shape
    if axes is None or cut.axis not in axes:
        return None
    before = product(axis.size for axis in axes[: axes.index(cut.axis)])
    for number, size in enumerate(shape):
        if size != 1 and product(shape[:number]) == before:
            factor = exact_quotient(size * cut.factor, cut.axis.size)
            return (number, factor) if isinstance(factor, int) else None
    return None


def reshaped_axes(load: Read) -> list[Axis] | None:
    """The axes of a flat read, outermost first, if it is the whole buffer in another shape."""
    (index,) = load.indices
    axes = sorted(index.axes, key=lambda axis: -typical(index.terms[axis]))
    sizes = [axis.size for axis in axes]
    is_dense = index.offset == 0 and dense_strides(sizes) == tuple(index.terms[axis] for axis in axes)
    return axes if is_dense and product(sizes) == product(load.buffer.shape) else None
