"""Adam's update of a weight and its two averages, in one pass over their memory."""

from functools import cache, reduce

import numpy as np

from onnxloom.compiler.llvm.values import BOOL, INT64, Value
from onnxloom.compiler.llvm.writer import Code, Writer
from onnxloom.compiler.routines.convention import FAULT, GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.routines.vectors import in_vectors
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType


@cache
def adam_kernel(target: Target, dtype: DType, *, has_places: bool, has_sizes: bool) -> Code:
    """Takes `count` elements in rows of `width`, and then the inputs and outputs of AdamUpdate.

    With places, the gradient has `n_places` rows. If it `has_sizes`, each element has its own size of step.
    """
    writer = new_kernel(target)
    count, width, n_places = (argument(writer, position) for position in (1, 2, 3))
    pointers = [writer.pointer(argument(writer, position)) for position in range(4, 17)]
    weights, means, squares, gradients, sizes, decays, share_at, keep_at, is_sound_at, places, *results = pointers
    beta_1, rest_1, beta_2, rest_2, epsilon = (writer.load(decays, dtype, number) for number in range(5))
    share, keep = writer.load(share_at, dtype), writer.load(keep_at, dtype)
    is_sound = writer.load(is_sound_at, BOOL)
    one_size = None if has_sizes else writer.load(sizes, dtype)

    def update(start: Value, source: Value, length: Value) -> None:
        for offset, lanes in in_vectors(writer, dtype, length):
            at = start + offset
            old = weight, mean, square = [writer.load(own, dtype, at, lanes) for own in (weights, means, squares)]
            gradient = writer.load(gradients, dtype, source + offset, lanes) * share
            mean = _flushed(mean * beta_1 + gradient * rest_1)
            square = _flushed(square * beta_2 + gradient * gradient * rest_2)
            size = writer.load(sizes, dtype, at, lanes) if one_size is None else one_size
            weight = weight * keep - mean / (square.intrinsic("sqrt") + epsilon) * size
            for result, after, before in zip(results, (weight, mean, square), old, strict=True):
                writer.store(is_sound.select(after, before), result, at)

    are_in_place = (argument(writer, 4 + number).binary("eq", argument(writer, 14 + number)) for number in range(3))
    may_skip = reduce(Value.__and__, are_in_place) & keep.binary("eq", 1)
    with task_loop(writer, (count + width - 1) / width) as row:
        start = row * width
        if not has_places:
            update(start, start, width.intrinsic("smin", count - start))
        else:
            place = writer.load(places, INT64, row)
            with writer.when((place < 0) | place.binary("ge", n_places)):
                writer.ret(FAULT)
            # Most rows of a large vocabulary are never read. They have no gradient and no averages, so nothing moves.
            is_idle = writer.variable(may_skip & place.binary("eq", 0))
            with writer.when(is_idle.get()):
                is_idle.set(_are_zeros(writer, dtype, (means, squares), start, width))
            with writer.when(~is_idle.get()):
                update(start, place * width, width)
    writer.ret(GO_ON)
    return writer.compile()


def _flushed(average: Value) -> Value:
    """One that only decays would end as a denormal number and stay one, which some processors multiply slowly."""
    return (average.intrinsic("fabs") < float(np.finfo(average.dtype).tiny)).select(0, average)


def _are_zeros(writer: Writer, dtype: DType, arrays: tuple[Value, Value], start: Value, length: Value) -> Value:
    found = writer.variable(writer.constant(0, BOOL))
    for offset, lanes in in_vectors(writer, dtype, length):
        first, second = (writer.load(array, dtype, start + offset, lanes).binary("ne", 0) for array in arrays)
        found.set(found.get() | (first | second).any())
    return ~found.get()
