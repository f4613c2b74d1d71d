"""Random numbers, each a hash of its position and of a seed that every run draws anew."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from onnxloom.compiler.formulas import (
    BOOL,
    FLOAT32,
    INT64,
    Expr,
    Index,
    Position,
    dense_strides,
    flat_index,
    index_value,
    literal,
)
from onnxloom.compiler.llvm.values import UINT64
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.casts import cast_to, native_type
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.measuring import check, only_element, provided, within_limit
from onnxloom.compiler.lowering.operand import Operand, is_native
from onnxloom.compiler.lowering.reduce import fold
from onnxloom.compiler.lowering.registry import RunSeed, expect, lowering, pointwise, validating
from onnxloom.compiler.lowering.running import running_totals
from onnxloom.compiler.lowering.special import polynomial
from onnxloom.compiler.routines.sorting import search_kernel
from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.model import Node
from onnxloom.opset.randomness import HASH_LAST_SHIFT, HASH_ROUNDS, HASH_STEP, is_seeded
from onnxloom.values import DType, dtype_name, is_float


def _hashed(state: Expr) -> Expr:
    for shift, factor in HASH_ROUNDS:
        state = state.apply("xor", state / 2**shift) * factor
    return state.apply("xor", state / 2**HASH_LAST_SHIFT)


def _fraction(bits: Expr, n_bits: int, dtype: DType) -> Expr:
    """The highest bits as a number from 0 up to 1."""
    return (bits / 2 ** (64 - n_bits)).cast(np.dtype(np.int32) if n_bits < 32 else INT64).cast(dtype) * 2.0**-n_bits


def _drawn(
    draw: Callable[[Expr, Expr, DType], Expr],
    like: Operand | None,
    shape: Sequence[int],
    code: int | None,
    builder: Builder,
    run_seed: RunSeed,
) -> Operand:
    """`draw` makes one element of two independent words of random bits, as a float32 if the type is narrower."""
    with validating():
        dtype = like.dtype if like is not None and code is None else dtype_of(code or 0)
    expect(is_native(dtype) and is_float(dtype), f"it has no native form for {dtype_name(dtype)}")
    sizes = shape if like is None else like.shape
    seed = run_seed().at(()).cast(UINT64)
    for turn in builder.turns:
        seed = _hashed(seed + index_value(turn).cast(UINT64) * HASH_STEP)

    def element(at: Position) -> Expr:
        state = seed + index_value(flat_index(at, dense_strides(sizes)) * 2).cast(UINT64) * HASH_STEP
        return draw(_hashed(state), _hashed(state + HASH_STEP), dtype)

    return cast_to(within_limit(builder.compute(sizes, element)), dtype)


def _expect_no_seed(node: Node) -> None:
    expect(not is_seeded(node), "it has a seed, and both engines must draw the same numbers")


@lowering("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Operand | None = None,
    *,
    shape: Sequence[int],
    dtype: int | None,
    low: float,
    high: float,
    node: Node,
    builder: Builder,
    run_seed: RunSeed,
) -> Operand:
    def draw(bits: Expr, _: Expr, drawn: DType) -> Expr:
        wide = np.promote_types(drawn, FLOAT32)
        share = _fraction(bits, np.finfo(wide).nmant + 1, wide)
        # Rounding must not reach the open end of the interval.
        last = float(np.nextafter(drawn.type(high), drawn.type(low)))
        return ((1 - share) * low + share * high).apply("min", max(low, last)).apply("max", min(low, last))

    _expect_no_seed(node)
    return _drawn(draw, like, shape, dtype, builder, run_seed)


@lowering("Bernoulli")
def bernoulli(chances: Operand, *, dtype: int | None, node: Node, builder: Builder, run_seed: RunSeed) -> Operand:
    """The function body in its schema gives 1 where the draw is *above* the chance."""

    def draw(bits: Expr, _: Expr, drawn: DType) -> Expr:
        return _fraction(bits, 53, drawn)

    _expect_no_seed(node)
    with validating():
        result = chances.dtype if dtype is None else dtype_of(dtype)
    expect(is_native(result), f"it has no native form for {dtype_name(result)}")
    draws = _drawn(draw, chances, (), TensorProto.DOUBLE, builder, run_seed)
    return pointwise(lambda drawn, chance: drawn.apply("lt", chance.cast(drawn.dtype)).cast(result), draws, chances)


@lowering("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Operand | None = None,
    *,
    shape: Sequence[int],
    dtype: int | None,
    mean: float,
    scale: float,
    node: Node,
    builder: Builder,
    run_seed: RunSeed,
) -> Operand:
    """By the method of Box and Muller. Half a turn gives every sine, and there a short series is exact."""

    def draw(first: Expr, second: Expr, drawn: DType) -> Expr:
        drawn = np.promote_types(drawn, FLOAT32)
        n_bits, n_terms = (31, 7) if drawn == FLOAT32 else (53, 11)
        radius = (-2 * (_fraction(first, n_bits, drawn) + 2.0**-n_bits).apply("log")).apply("abs").apply("sqrt")
        angle = (_fraction(second, n_bits, drawn) - 0.5) * math.pi
        sine = angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(n_terms)])
        return radius * sine * scale + mean

    _expect_no_seed(node)
    return _drawn(draw, like, shape, dtype, builder, run_seed)


@lowering("Dropout", since=10)
def dropout(
    x: Operand,
    ratio: Operand | float | None = None,
    training: Operand | None = None,
    *,
    node: Node,
    builder: Builder,
    run_seed: RunSeed,
) -> tuple[Operand, Operand]:
    if training is None or training.known.scalar == 0:
        return x, builder.formula(x.shape, lambda _: literal(True, BOOL))
    _expect_no_seed(node)
    given = (
        only_element(ratio, "ratio")
        if isinstance(ratio, Operand)
        else literal(0.5 if ratio is None else ratio, FLOAT64)
    )
    rate = only_element(training, "training mode").cast(BOOL).select(given.cast(FLOAT64), 0)
    check(builder, rate.apply("ge", 0), rate < 1)
    draws = _drawn(lambda bits, _, drawn: _fraction(bits, 31, drawn), x, (), TensorProto.DOUBLE, builder, run_seed)
    kept = draws.map(lambda drawn: drawn.apply("ge", rate))
    factor = builder.compute((), lambda _: (1 / (1 - rate)).cast(x.dtype))
    return pointwise(lambda value, keep, gain: value * keep.cast(x.dtype) * gain, x, kept, factor), kept


@lowering("Dropout")
def dropout_with_float_mask(
    x: Operand, *, ratio: float, is_test: int = 1, node: Node, builder: Builder, run_seed: RunSeed
) -> tuple[Operand, Operand]:
    training = builder.constant(np.array(not is_test))
    y, kept = dropout(x, ratio, training, node=node, builder=builder, run_seed=run_seed)
    return y, cast_to(kept, x.dtype)


@lowering("Multinomial")
def multinomial(
    logits: Operand, *, dtype: int, sample_size: int, node: Node, builder: Builder, run_seed: RunSeed
) -> Operand:
    """Each draw is looked up among the running totals of its row's chances."""
    _expect_no_seed(node)
    expect(logits.rank == 2, "its input is no matrix")
    expect(not builder.batch_axes, "it is inside a loop that runs all at once")
    (rows, classes) = logits.shape
    wide = cast_to(logits, FLOAT64)
    builder.at_most(1, classes)
    chances = pointwise(lambda value, peak: (value - peak).apply("exp_nonpositive"), wide, fold("max", wide, [1]))
    ends = running_totals("add", chances, 1)
    totals = ends.view((rows, 1), lambda at: [at[0], Index(offset=classes - 1)])
    shape = ends.view((rows, sample_size), lambda _: [Index(), Index()])
    draws = _drawn(lambda bits, _, drawn: _fraction(bits, 53, drawn), shape, (), TensorProto.DOUBLE, builder, run_seed)
    sought = pointwise(Expr.__mul__, draws, totals.map(lambda total: provided(total, total > 0)))
    found = builder.new_buffer(INT64, (rows, sample_size))
    arguments = (rows, classes, sample_size, builder.dense(ends), builder.dense(sought), found)
    builder.call("search", search_kernel(builder.target, FLOAT64), arguments, (found,), 50 * sample_size)
    return cast_to(builder.whole(found), native_type(dtype))
