"""Linear attention's recurrence, as one call for all tokens."""

from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import (
    expect,
    expect_float,
    expect_shape,
    expect_unbatched,
    integers_in,
    lowering,
)
from onnxloom.compiler.routines.linear_recurrence import Layer, linear_recurrence_kernel
from onnxloom.graph.model import PRIVATE


@lowering("LinearRecurrence", domain=PRIVATE)
def linear_recurrence(
    q: Operand, k: Operand, v: Operand, past: Operand, retention: Operand | None = None, rates: Operand | None = None
) -> tuple[Operand, Operand]:
    expect_float(q)
    expect_unbatched(q, k, v, past, retention, rates)
    expect(all(x.dtype == q.dtype for x in (k, v, past, retention, rates) if x), "its inputs differ in type")
    expect(q.rank == 5 and all(x.rank == 4 for x in (v, retention, rates) if x), "its inputs are not split into heads")
    builder, leading = q.builder, q.shape[:3]
    sizes = (*q.shape[3:], v.shape[3], retention.shape[3] if retention else 0)
    members, key_size, value_size, retentions = integers_in(sizes)  # type: ignore[arg-type]
    expect(min(members, key_size, value_size) > 0 and retentions in (0, 1, key_size), "its head sizes are invalid")
    expect_shape(k, (*leading, key_size), "key")
    expect_shape(v, (*leading, value_size), "value")
    expect_shape(past, (leading[0], leading[2], key_size, value_size), "state")
    if retention:
        expect_shape(retention, (*leading, retentions), "decay")
    if rates:
        expect_shape(rates, (*leading[:2], 1 if rates.shape[2] == 1 else leading[2], 1), "beta")
        rates = rates.view((*leading, 1), lambda at: at)
    y, present = builder.new_buffer(q.dtype, (*leading, members, value_size)), builder.new_buffer(q.dtype, past.shape)
    layer = Layer(q.dtype, members, key_size, value_size, retentions, rates is not None)
    sources = [builder.dense(x) if x else 0 for x in (q, k, v, retention, rates, past)]
    work = (leading[1] + 1) * leading[2] * (members + 2) * key_size * value_size // 8
    kernel, targets = linear_recurrence_kernel(builder.target, layer), (y, present)
    builder.call("linear attention", kernel, (*leading, *sources, *targets), targets, work, divisible=True)
    return builder.whole(y), builder.whole(present)
