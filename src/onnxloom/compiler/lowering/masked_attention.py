"""Attention with a mask that the model computes. Each run looks whether the keys ahead can be skipped."""

import math
from dataclasses import replace
from functools import reduce

from onnxloom.compiler.formulas import (
    FLOAT32,
    Axis,
    Expr,
    Index,
    Position,
    Shape,
    Substitution,
    index_value,
    reduced,
)
from onnxloom.compiler.llvm.values import INT32
from onnxloom.compiler.lowering.builder import Builder, Element
from onnxloom.compiler.lowering.casts import cast_to
from onnxloom.compiler.lowering.elementwise import is_nan
from onnxloom.compiler.lowering.linalg import in_groups, matmul, repeated_batch
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.reduce import fold
from onnxloom.compiler.lowering.registry import expect_float, lowering, pointwise
from onnxloom.compiler.lowering.softmax import softmax
from onnxloom.compiler.statements import Write
from onnxloom.dims import Size, maximum, minimum
from onnxloom.graph.model import PRIVATE

# With fewer, looking costs more than skipping gains.
_FEWEST_QUERIES = 128
# Scores of such queries and keys stay far below the gap, so a mask that is lower by that much gives a weight of 0.
_LARGEST_ELEMENT, _HIDING_GAP = 2.0**30, 2.0**100
# A mask of such operations, and of so few, is computed again for each head.
_CHEAP = frozenset(("read", "index", "literal", "select", "cast", "not", "and", "or", "add", "sub", "mul"))
_CHEAP |= {"eq", "ne", "lt", "le", "gt", "ge"}
_MOST_INLINED = 12


@lowering("MaskedAttention", domain=PRIVATE)
def masked_attention(
    q: Operand, k: Operand, v: Operand, mask: Operand, *, scale: float, softcap: float, zero_nan: int
) -> Operand:
    """`k` is transposed."""
    expect_float(q, k, v, mask)
    if not _is_usual(q, k, v, mask):
        logits = _logits(q, k, mask, scale, softcap)
        weights = softmax(logits, [logits.rank - 1])
        weights = weights.map(lambda w: is_nan(w).select(0, w)) if zero_nan else weights
        return matmul(cast_to(weights, v.dtype), v)
    builder = q.builder
    (q, of_queries), (k, of_keys) = map(_unscaled, (q, k))
    scale *= of_queries * of_keys
    batch = builder.broadcast(*(x.shape[:2] for x in (q, k, v, mask)))
    n_queries, n_keys = q.shape[2], builder.equal(k.shape[3], v.shape[2])
    builder.equal(n_queries, builder.broadcast([n_queries], mask.shape[2:3])[0])
    builder.equal(n_keys, builder.broadcast([n_keys], mask.shape[3:])[0])
    mask = replace(mask, value=_Inlining(builder, mask.axes[2:]).expr(mask.value))
    diagonal = _diagonal(q, k, v, mask, n_keys)
    repeats = repeated_batch(k)
    if repeats is not None and repeats[0] == 1 and q.shape[1] == k.shape[1] == v.shape[1]:
        q, k, v, mask = (
            in_groups(x.view((x.shape[0], batch[1], *x.shape[2:]), list), *repeats) for x in (q, k, v, mask)
        )
    y = matmul(_weights(_logits(q, k, mask, scale, softcap), diagonal, zero_nan), v)
    return builder.reshape(y, (*batch, *y.shape[-2:]))


def _is_usual(*operands: Operand) -> bool:
    """Whether they are float32s with a batch and heads, and the mask cannot stretch the scores."""
    q, k, _, mask = operands
    if q.builder.batch_axes or any(x.rank != 4 or x.dtype != FLOAT32 for x in operands):
        return False
    is_few = isinstance(q.shape[2], int) and q.shape[2] < _FEWEST_QUERIES
    return not is_few and k.shape[3] != 1 and (q.builder.may_guess or mask.shape[2:] == (q.shape[2], k.shape[3]))


def _unscaled(x: Operand) -> tuple[Operand, float]:
    if x.factors is None or x.factors[1].value.number is None:
        return x, 1
    return x.factors[0], x.factors[1].value.number


def _logits(q: Operand, k: Operand, mask: Operand, scale: float, softcap: float) -> Operand:
    def logit(score: Expr, bias: Expr) -> Expr:
        scaled = score * scale
        return ((scaled / softcap).apply("tanh") * softcap if softcap else scaled) + bias

    return pointwise(logit, matmul(q, k), mask)


def _weights(logits: Operand, diagonal: Size, zero_nan: int) -> Operand:
    """A row of a Softmax is NaN throughout if its peak is not finite, and otherwise nowhere."""
    keys = [logits.rank - 1]

    def power(value: Expr, peak: Expr) -> Expr:
        found = (value - peak).apply("exp_nonpositive")
        return (peak.apply("abs") < math.inf).select(found, 0) if zero_nan else found

    powers = pointwise(power, logits, fold("max" if zero_nan else "max_of_numbers", logits, keys))
    for triangular in (logits, powers):
        triangular.value.detail.buffer.diagonal = diagonal
    inverse = fold("add", powers, keys).map(lambda total: 1 / total.apply("eq", 0).select(1, total))
    return replace(pointwise(Expr.__mul__, powers, inverse), factors=(powers, inverse))


def _diagonal(q: Operand, k: Operand, v: Operand, mask: Operand, n_keys: Size) -> Size:
    """The number of past keys, if no query needs a key ahead of its own. Otherwise that of all the keys.

    Adding a mask and weighing by 0 both let NaN and infinity through, so then no key is skipped.
    """
    builder, n_queries = q.builder, q.shape[2]
    n_past = n_keys - n_queries
    looks = minimum(n_queries // _FEWEST_QUERIES, maximum(n_past + 1, 0), 1)

    def is_seen_ahead(at: Position) -> Expr:
        own_key = at[2] + n_past
        # A query of the padding after a text does not see its own key, but it sees the first.
        seen = mask.at([*at[:3], own_key]).apply("max", mask.at([*at[:3], Index()]))
        bias = mask.at(at)
        is_hidden = bias.apply("eq", -math.inf).apply("or", bias < seen - _HIDING_GAP)
        return (index_value(at[3]) > index_value(own_key)).apply("and", is_hidden.apply("not"))

    def any_of(shape: Shape, test: Element) -> Expr:
        """It has a result for each row first, so that threads can share the work."""
        rows = builder.compute(
            (shape[0] * looks, *shape[1:3]), lambda at: reduced("max", shape[3:], lambda k: test([*at, *k]).cast(INT32))
        )
        return fold("max", rows, range(3)).at([Index()] * 3)

    def is_extreme(x: Operand) -> Expr:
        return any_of(x.shape, lambda at: (x.at(at).apply("abs") < _LARGEST_ELEMENT).apply("not"))

    flags = [*map(is_extreme, (q, k.transposed((0, 1, 3, 2)), v))]
    flags.append(any_of((*mask.shape[:2], n_queries, n_keys), is_seen_ahead))
    needs_all = reduce(lambda first, second: first.apply("max", second), flags, index_value(1 - looks).cast(INT32)) > 0
    found = needs_all.select(index_value(n_keys), index_value(n_past))
    return builder.measure(builder.formula((), lambda _: found))


class _Inlining(Substitution):
    """Puts in the formulas of the buffers that vary along all the `axes`, so that a square mask needs no memory."""

    def __init__(self, builder: Builder, axes: tuple[Axis, ...]) -> None:
        super().__init__({})
        writes = (item for item in builder.blocks[-1].statements if isinstance(item, Write) and item.whole)
        self._writers = {write.target: write for write in writes}
        self._axes, self._count = set(axes), 0

    def rebuilt(self, expr: Expr) -> Expr:
        if expr.op != "read":
            return super().rebuilt(expr)
        buffer, indices, flat = expr.detail
        write = self._writers.get(buffer)
        is_square = self._axes <= {axis for index in indices for axis in index.axes}
        if write is None or flat or not is_square or self._count == _MOST_INLINED:
            return expr
        if any(part.op not in _CHEAP for part in write.parts):
            return expr
        self._count += 1
        return self.expr(Substitution(dict(zip(write.axes, indices, strict=True))).expr(write.value))
