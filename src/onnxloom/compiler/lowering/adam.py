"""Adam's update inside a step of training."""

from onnxloom.compiler.formulas import BOOL, INT64, product
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, expect_float, expect_shape, expect_unbatched, lowering
from onnxloom.compiler.routines.adam import adam_kernel
from onnxloom.dims import Size
from onnxloom.graph.model import PRIVATE

# Threads share a whole gradient in rows of this many elements.
_WIDTH = 4096
_CYCLES_AN_ELEMENT = 2


@lowering("AdamUpdate", domain=PRIVATE)
def adam_update(
    weight: Operand,
    mean: Operand,
    square: Operand,
    gradient: Operand,
    size: Operand,
    decays: Operand,
    share: Operand,
    keep: Operand,
    is_sound: Operand,
    places: Operand | None = None,
) -> tuple[Operand, ...]:
    builder, shape = weight.builder, weight.shape
    floats = weight, mean, square, gradient, size, decays, share, keep
    expect_float(weight)
    expect(all(own.dtype == weight.dtype for own in floats) and is_sound.dtype == BOOL, "its inputs differ in type")
    expect_unbatched(*floats, is_sound, places)
    expect_shape(mean, shape, "mean")
    expect_shape(square, shape, "square")
    expect_shape(decays, (5,), "decays")
    expect(not (share.rank or keep.rank or is_sound.rank), "a factor of it is no scalar")
    width: Size
    n_places: Size
    if places is None:
        expect_shape(gradient, shape, "gradient")
        width, n_places, places = _WIDTH, 0, is_sound
    else:
        expect(shape and gradient.rank and places.dtype == INT64, "its places are no rows of its gradient")
        expect_shape(places, shape[:1], "places")
        expect_shape(gradient, (gradient.shape[0], *shape[1:]), "gradient")
        width, n_places = product(shape[1:]), gradient.shape[0]
        builder.at_most(1, width)
    if size.rank:
        builder.broadcast(size.shape, shape)
        size = builder.compute(shape, size.at)
    inputs = weight, mean, square, gradient, size, decays, share, keep, is_sound, places
    sources = [builder.dense(operand) for operand in inputs]
    results = [builder.new_buffer(weight.dtype, shape) for _ in range(3)]
    kernel = adam_kernel(builder.target, weight.dtype, has_places=places is not is_sound, has_sizes=size.rank > 0)
    count = product(shape)
    # As a single row, so that it is never cut into blocks.
    arguments = (1, count, width, n_places, *sources, *results)
    in_place = tuple(zip(sources, results, strict=False))
    builder.call("adam", kernel, arguments, results, _CYCLES_AN_ELEMENT * count, divisible=True, in_place=in_place)
    return tuple(map(builder.whole, results))
