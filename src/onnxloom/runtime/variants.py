"""What an executable assumes of its inputs: a dtype and rank for each, and which sizes are fixed or equal."""

from collections.abc import Sequence

import numpy as np

from onnxloom.executable.format import Variant
from onnxloom.values import DeclaredShape, TensorType, Value, ValueType


def variant_of(inputs: Sequence[Value], declared: Sequence[ValueType | None], *, fix_ones: bool) -> Variant:
    """Sizes stay symbols unless the model fixes them. With `fix_ones`, so that they can broadcast, 1s do not."""
    symbols: dict[object, str] = {}

    def shape_of(position: int, shape: tuple[int, ...], names: DeclaredShape | None) -> tuple[int | str, ...]:
        names = names if names is not None and len(names) == len(shape) else (None,) * len(shape)
        return tuple(
            size
            if size == name or (fix_ones and size == 1)
            # Nothing holds feeds to the names in a model, so a name is shared only where the sizes agree.
            else symbols.setdefault((name, size) if isinstance(name, str) else (position, axis), f"n{len(symbols)}")
            for axis, (name, size) in enumerate(zip(names, shape, strict=True))
        )

    return tuple(
        (x.dtype, shape_of(position, x.shape, given.shape if isinstance(given, TensorType) else None))
        if type(x) is np.ndarray
        else None
        for position, (x, given) in enumerate(zip(inputs, declared, strict=True))
    )
