"""What an executable assumes of its inputs: a dtype and rank for each, and which sizes are fixed or equal."""

from collections.abc import Iterable, Sequence
from enum import Enum

import numpy as np

from onnxloom.executable.format import Variant
from onnxloom.values import NO_NAMES, DeclaredShape, MapType, SequenceType, TensorType, Value, ValueType


class VariantMode(Enum):
    """The programs that a run tries, in this order. The first two make guesses, such as that no size is broadcast."""

    # Sizes of one name are equal.
    USUAL = "usual"
    # The sizes that are 1 are fixed too, so that they can broadcast.
    ONES = "ones"
    GENERAL = "general"


def variant_of(inputs: Sequence[Value], declared: Sequence[ValueType | None], mode: VariantMode) -> Variant:
    """Sizes stay symbols unless the model fixes them."""
    symbols: dict[object, str] = {}

    def size_of(size: int, name: int | str | None) -> int | str:
        if size == name or (mode is VariantMode.ONES and size == 1):
            return size
        # Nothing holds feeds to the names in a model, so a name is shared only where the sizes agree.
        return symbols.setdefault((name, size) if _is_shared(name, mode) else object(), f"n{len(symbols)}")

    def shape_of(shape: tuple[int, ...], names: DeclaredShape | None) -> tuple[int | str, ...]:
        return tuple(
            map(size_of, shape, names if names is not None and len(names) == len(shape) else [None] * len(shape))
        )

    return tuple(
        (x.dtype, shape_of(x.shape, given.shape if isinstance(given, TensorType) else None))
        if type(x) is np.ndarray
        else None
        for x, given in zip(inputs, declared, strict=True)
    )


def declared_variant(types: Iterable[ValueType | None], mode: VariantMode = VariantMode.USUAL) -> Variant:
    """The one that feeds have if they follow the model's declarations."""
    symbols: dict[object, str] = {}

    def size_of(size: int | str | None) -> int | str:
        if isinstance(size, int) and size >= 0:
            return size
        return symbols.setdefault(size if _is_shared(size, mode) else object(), f"n{len(symbols)}")

    return tuple(
        (given.dtype, tuple(map(size_of, given.shape)))
        if isinstance(given, TensorType) and given.dtype is not None and given.shape is not None
        else None
        for given in types
    )


def is_fully_declared(given: ValueType | None) -> bool:
    """Whether all valid feeds of this type need the same code."""
    if isinstance(given, TensorType):
        return given.dtype is not None and given.shape is not None
    return isinstance(given, MapType | SequenceType)


def _is_shared(name: int | str | None, mode: VariantMode) -> bool:
    return mode is not VariantMode.GENERAL and isinstance(name, str) and name not in NO_NAMES
