"""What a compiled plan assumes of its inputs: a dtype and rank for each, and which sizes are fixed or equal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from onnxloom.dims import Dim, ShapeConstraint, Size, symbol
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import TensorType, Value, ValueType

Variant: TypeAlias = tuple[ShapeResult, ...]


def variant_of(inputs: Sequence[Value], declared: Sequence[ValueType | None], *, fix_ones: bool) -> Variant:
    """Sizes stay symbols unless the model fixes them. With `fix_ones`, so that they can broadcast, 1s do not."""
    symbols: dict[object, Dim] = {}

    def described(position: int, x: Value, expected: ValueType | None) -> ShapeResult:
        if type(x) is not np.ndarray:
            return ShapeResult()
        names = expected.shape if isinstance(expected, TensorType) else None
        names = names if names is not None and len(names) == x.ndim else (None,) * x.ndim
        shape: list[Size] = []
        for axis, (name, size) in enumerate(zip(names, x.shape, strict=True)):
            if size in (name, 0) or (fix_ones and size == 1):
                shape.append(size)
            else:
                # Nothing holds feeds to the names in a model, so a name is shared only where the sizes agree.
                key = (name, size) if isinstance(name, str) else (position, axis)
                shape.append(symbols.setdefault(key, symbol(f"n{len(symbols)}")))
        return ShapeResult.tensor(x.dtype, shape)

    return tuple(described(position, *pair) for position, pair in enumerate(zip(inputs, declared, strict=True)))


def with_equal_symbols(variant: Variant, guards: Iterable[ShapeConstraint]) -> Variant:
    """With one symbol for those that the guards need equal, which shows that several inputs have the same rows."""
    own = frozenset[str]().union(*(result.symbols for result in variant))
    first = {name: name for name in own}
    for guard in guards:
        names = [size.name for size in guard.sizes if isinstance(size, Dim) and size.name in own]
        if guard.kind in ("equal", "broadcast") and len(names) == 2:
            kept, dropped = sorted(first[name] for name in names if name)
            first = {name: kept if leader == dropped else leader for name, leader in first.items()}
    renamed: Mapping[str, Size] = {name: symbol(leader) for name, leader in first.items()}
    return tuple(result.resolve(renamed) for result in variant)


def fits(variant: Variant, inputs: Sequence[Value]) -> bool:
    sizes: dict[Size, int] = {}
    pairs = (
        pair for r, x in zip(variant, inputs, strict=True) if r.shape for pair in zip(r.shape, x.shape, strict=True)
    )
    return all(sizes.setdefault(size, actual) == actual for size, actual in pairs)
