"""How shape rules are registered and written.

A rule is a plain function, like a kernel: a `ShapeResult` for each input by position (None if omitted), and
attributes by keyword (see `opset.binding`; `n_outputs`, `opset`, `double_outputs` and `node` can be asked for too).
It returns one result, or a tuple of them; extra ones are ignored, and missing ones are unknown.

    @rule("MatMulLike", since=13)
    def matmul_like(a: ShapeResult, b: ShapeResult, *, context: Context) -> ShapeResult:
        (*batch_a, rows, inner_a), (*batch_b, inner_b, columns) = a.dims, b.dims
        context.equal(inner_a, inner_b)
        return a.like((*context.broadcast(batch_a, batch_b), rows, columns))

Reading inputs
- `x.shape` is None if the rank is unknown. `x.dims` and `x.rank` raise `UndecidedError` instead, and the outputs
  then get the dtypes that the schema implies. So most rules need no test for it; use `x.shape` where an attribute
  decides the dtype, or where the rank of the output is known anyway.
- `x.array` is a constant of any dtype and size, or None; `x.ints` is the same as a flat tuple of ints.
- `x.entries` is a shape-like tensor as a flat tuple of int, Dim and None (an unknown entry); `x.scalar` is its one
  entry. Entries may be negative. Small constants are folded by the kernels, so a rule never computes on them.
- Sizes support `+ - * // %`; `onnxloom.dims` has `minimum` and `maximum`. `a == b` means "provably equal", and
  there is no `<`. A size may be 0 or 1: never assume otherwise.

Making outputs
- `x.like(shape)`, `x.astype(dtype)`, `ShapeResult.tensor(dtype, shape)`, `.sequence(element, length)`,
  `.sequence_of(items)`, `.map(key, element)`, `.optional(element)`. `a.either(b)` is what two have in common.
- None in a shape is a size that the rule cannot tell; it gets a symbol of its own. For a size that depends on the
  data, `context.data_dependent(low, high)` gives a symbol with bounds.
- Returning `x` itself passes on its dtype and shape, but not its contents (only Identity and `with_values` do).

Requirements
- `context.equal`, `broadcast`, `at_most`, `divisible` and `one_of` record constraints; see `Context`. Require only
  what the kernel refuses to run without: a size that runs must never be refused.
- Raise ValueError for inputs that can never work. Its text completes "The <node> cannot take <inputs>: ...".
- Naming a list attribute converts it to a tuple. For the length of a long one, take `node` and look at
  `node.attributes[name].value`.

An operator with no rule is inferred through its composite, or the function body in its schema.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from onnxloom.opset.registry import Registry

Rule: TypeAlias = Callable[..., Any]
Rules: TypeAlias = Mapping[tuple[str, str], Rule]

rule = Registry("onnxloom.shapes")
