"""Finds the kernels that can run one after another on a band of rows, so that what they pass on stays in cache.

A chain ends in a product, and takes in the kernels whose results nothing else reads: attention's scores and Softmax,
a depthwise convolution with the pointwise ones after it, or the steps of Winograd's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from onnxloom.compiler.formulas import Axis, Buffer, Read, dense_strides, product, typical
from onnxloom.compiler.loops.copies import kernels_in
from onnxloom.compiler.loops.fusion import Fused, FusedLoop, Item
from onnxloom.compiler.statements import ExternCall
from onnxloom.dims import exact_quotient, is_nonnegative, substitute, symbols_of

MOST_OUTER_CUTS = 2
# Less stays in cache anyway.
_LEAST_PASSED_BYTES = 256 << 10
# Each band reads all the weights again, so they must be small beside a cache, and beside what is passed on.
_MOST_WEIGHT_BYTES, _LEAST_PASSED_WEIGHTS = 640 << 10, 4
# Fewer are no layer's weights, and may join attention.
_LEAST_WEIGHT_BYTES = 4096


class Part(NamedTuple):
    """A kernel's axis that a cut runs across, and its positions for each of the last kernel's."""

    axis: Axis
    factor: int


Cut: TypeAlias = dict[Fused, Part]


@dataclass(eq=False)
class Chain:
    """A band has one position of each `outer` cut, such as a head, and several of `rows`.

    It `attends` if all rows share data that is not constant, as queries share the keys.
    """

    kernels: list[Fused]
    rows: Cut
    outer: list[Cut]
    attends: bool
    weight_bytes: int

    @property
    def passed(self) -> list[Buffer]:
        return [kernel.write.target for kernel in self.kernels[:-1]]


def with_chains(items: Sequence[Item], outputs: Collection[Buffer], row_symbol: str | None) -> list[Item | Chain]:
    """A chain stands where its last kernel did. The region takes the rows of `row_symbol` in blocks by itself."""
    finder, made = _Finder(items, outputs, row_symbol), list[Item | Chain]()
    for item in reversed(items):
        if not isinstance(item, Fused):
            made.append(item)
        elif item not in finder.taken:
            made.append(finder.chain_to(item) or item)
    return made[::-1]


class _Finder:
    def __init__(self, items: Sequence[Item], outputs: Collection[Buffer], row_symbol: str | None) -> None:
        self.row_symbol, self.taken = row_symbol, set[Fused]()
        self.order = {item: number for number, item in enumerate(items) if isinstance(item, Fused)}
        self.writers = {k.write.target: k for k in self.order if k.write.whole and k.write.target not in outputs}
        self.readers = defaultdict[Buffer, set[Fused]](set)
        for item in items:
            for kernel in kernels_in(item):
                for place in kernel.reads:
                    self.readers[place.buffer].add(kernel)
            for buffer in () if isinstance(item, Fused) else _held_by(item):
                self.writers.pop(buffer, None)

    def chain_to(self, last: Fused) -> Chain | None:
        # The first of three axes counts images or sentences, and is mostly 1.
        batch = last.write.axes[: len(last.write.axes) > 2]
        ones = dict.fromkeys((*symbols_of(*(axis.size for axis in batch)), self.row_symbol or ""), 1)

        def size_of(buffers: Iterable[Buffer]) -> int:
            return sum(typical(substitute(buffer.nbytes, ones)) for buffer in buffers)

        # Chains grow some times larger than what their last kernel reads.
        if not last.reduced_axes or 8 * size_of(self._feeders([last])) < _LEAST_PASSED_BYTES:
            return None
        chains = (self._grown(last, axis) for axis in last.write.axes[len(batch) :] if self._may_lead(last, axis))
        least = ((chain, max(_LEAST_PASSED_BYTES, _LEAST_PASSED_WEIGHTS * chain.weight_bytes)) for chain in chains)
        paying = (chain for chain, size in least if size_of(chain.passed) >= size)
        best = max(
            paying,
            key=lambda chain: (size_of(chain.passed), len(chain.outer), typical(chain.rows[last].axis.size)),
            default=None,
        )
        self.taken.update(best.kernels if best else ())
        return best

    def _feeders(self, kernels: Sequence[Fused]) -> Iterator[Buffer]:
        return (place.buffer for kernel in kernels for place in kernel.reads if place.buffer in self.writers)

    def _may_lead(self, kernel: Fused, axis: Axis) -> bool:
        is_free = axis.size not in (0, 1) and self.row_symbol not in symbols_of(axis.size)
        return is_free and len(_summed(kernel)) > 1 and _keeps_weights(kernel, axis)

    def _grown(self, last: Fused, axis: Axis) -> Chain:
        shared, (first, *others) = _shared(last, axis), last.write.axes
        moving = (first, *(other for other in others if any(_moves(place, other) for place in shared)))
        outer = [{last: Part(a, 1)} for a in moving if a.size != 1 and a is not axis and _keeps_weights(last, a)]
        chain, tried = Chain([last], {last: Part(axis, 1)}, outer, *_sharing(last, axis)), set[Buffer]()
        while buffers := [buffer for buffer in self._feeders(chain.kernels) if buffer not in tried]:
            tried.add(buffer := max(buffers, key=lambda buffer: self.order[self.writers[buffer]]))
            if self.writers[buffer] not in self.taken:
                chain = self._with(self.writers[buffer], chain) or chain
        return replace(chain, outer=chain.outer[:MOST_OUTER_CUTS])

    def _with(self, kernel: Fused, chain: Chain) -> Chain | None:
        if (part := self._part_of(kernel, chain.rows)) is None:
            return None
        attends, weight_bytes = _sharing(kernel, part.axis)
        attends, weight_bytes = attends or chain.attends, weight_bytes + chain.weight_bytes
        parts = ((cut, self._part_of(kernel, cut)) for cut in chain.outer)
        outer = [cut | {kernel: own} for cut, own in parts if own and own.axis is not part.axis]
        # Heads are worth more than a mask that all of them share.
        loses_heads = attends and len(chain.kernels) > 1 and len(outer) < len(chain.outer)
        if loses_heads or weight_bytes > (_LEAST_WEIGHT_BYTES if attends else _MOST_WEIGHT_BYTES):
            return None
        return Chain([kernel, *chain.kernels], chain.rows | {kernel: part}, outer, attends, weight_bytes)

    def _part_of(self, kernel: Fused, cut: Cut) -> Part | None:
        """How the cut runs through a kernel's result, if all its readers are in the cut and agree."""
        buffer = kernel.write.target
        if not self.readers[buffer] <= cut.keys() or any(axis.size == 0 for axis in kernel.write.axes):
            return None
        found = {_followed(place, cut[k]) for k in self.readers[buffer] for place in k.reads if place.buffer is buffer}
        if len(found) != 1 or (only := found.pop()) is None:
            return None
        part = Part(kernel.write.axes[only[0]], only[1])
        return part if _keeps_weights(kernel, part.axis) else None


def _held_by(item: Item) -> Iterator[Buffer]:
    """The buffers that routines and the heads of loops read."""
    if isinstance(item, FusedLoop):
        yield from (item.repeat.count, item.repeat.going)
        yield from (buffer for inner in item.body for buffer in _held_by(inner))
    elif isinstance(item, ExternCall):
        yield from (given for given in item.arguments if isinstance(given, Buffer))


def _moves(place: Read, axis: Axis) -> bool:
    return any(axis in index.terms or not index.is_affine for index in place.indices)


def _summed(kernel: Fused) -> list[Read]:
    return [place for place in kernel.reads if any(_moves(place, axis) for axis in kernel.reduced_axes)]


def _shared(kernel: Fused, axis: Axis) -> list[Read]:
    """What the kernel's sums read alike at all positions along `axis`."""
    return [] if axis.size == 1 else [place for place in _summed(kernel) if not _moves(place, axis)]


def _sharing(kernel: Fused, axis: Axis) -> tuple[bool, int]:
    """Whether the rows along `axis` share data, and the bytes of the weights that they share."""
    buffers = {place.buffer for place in _shared(kernel, axis)}
    return any(buffer.array is None for buffer in buffers), sum(s.array.nbytes for s in buffers if s.array is not None)


def _keeps_weights(kernel: Fused, axis: Axis) -> bool:
    """Weights are packed once, for all bands."""
    return not any(place.buffer.array is not None and _moves(place, axis) for place in _summed(kernel))


def _followed(place: Read, part: Part) -> tuple[int, int] | None:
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


def _followed_through_reshape(place: Read, part: Part) -> tuple[int, int] | None:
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
