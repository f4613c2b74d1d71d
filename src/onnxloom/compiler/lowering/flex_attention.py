"""FlexAttention. Its modifiers may read values of the graph around it, which a function body cannot."""

from onnxloom.compiler.formulas import index_value
from onnxloom.compiler.lowering.casts import cast_to, native_type, widened
from onnxloom.compiler.lowering.linalg import matmul
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import LowerBody, expect, expect_shape, lowering
from onnxloom.compiler.lowering.softmax import softmax
from onnxloom.dims import maximum
from onnxloom.graph.model import Graph
from onnxloom.kernels.attention import PREVIEW


@lowering("FlexAttention", domain=PREVIEW)
def flex_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    scale: float | None,
    softmax_precision: int | None,
    score_mod: Graph | None = None,
    prob_mod: Graph | None = None,
    lower_body: LowerBody,
) -> Operand:
    expect(q.rank == k.rank == v.rank == 4, "its inputs are not of rank 4")
    expect_shape(k, (q.shape[0], *v.shape[1:3], q.shape[3]), "keys")
    expect_shape(v, (q.shape[0], *v.shape[1:]), "values")
    wide = widened(q)
    factor = 1 / index_value(q.shape[3]).cast(wide.dtype).apply("sqrt") if scale is None else scale
    scores = _grouped_product(wide.map(lambda x: x * factor), widened(k).transposed((0, 1, 3, 2)))
    precision = wide.dtype if softmax_precision is None else native_type(softmax_precision)

    def modified(x: Operand, modifier: Graph | None) -> Operand:
        x = cast_to(x, precision)
        results = [x] if modifier is None else lower_body(modifier, [x])
        expect(len(results) == 1, "a modifier of it gives more than one tensor")
        expect_shape(results[0], x.shape, "modifier's result")
        return results[0]

    weights = modified(softmax(widened(modified(scores, score_mod)), [3]), prob_mod)
    return cast_to(_grouped_product(cast_to(weights, wide.dtype), widened(v)), q.dtype)


def _grouped_product(a: Operand, b: Operand) -> Operand:
    """A product for each head of `a`. Neighbouring heads share a head of `b`."""
    builder = a.builder
    (batch, heads, rows, columns) = a.shape
    shared = b.shape[1]
    if heads == shared:
        return matmul(a, b)
    members = heads // maximum(shared, 1)
    builder.equal(heads, shared * members)
    groups = a.view((batch, shared, members, rows, columns), lambda at: [at[0], at[1] * members + at[2], *at[3:]])
    y = matmul(groups, builder.reshape(b, (b.shape[0], shared, 1, *b.shape[2:])))
    return builder.reshape(y, (batch, heads, rows, b.shape[3]))
