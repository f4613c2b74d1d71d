"""What is known of one value before a run."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnxloom.dims import Dim, Size, parse_formula, substitute, symbol
from onnxloom.dims.dim import as_size
from onnxloom.errors import ShapeError, printable
from onnxloom.values import (
    NO_NAMES,
    STRING,
    DType,
    MapType,
    OptionalType,
    SequenceType,
    Tensor,
    TensorType,
    Value,
    ValueType,
    dtype_name,
)

# Contents are followed for tensors of up to this many elements, and for sequences of up to this many items.
MOST_VALUES = 64
# A size of which nothing is known. It equals no other, not even another UNKNOWN. Inference gives each a symbol of
# its own, except in the element of a sequence, where it may differ from item to item.
UNKNOWN = symbol("?")


class OnnxKind(enum.Enum):
    TENSOR = "tensor"
    SEQUENCE = "sequence"
    MAP = "map"
    OPTIONAL = "optional"
    UNKNOWN = "unknown"


class UndecidedError(Exception):
    """A rule needs a rank or contents that are not known. Its outputs then get only their dtypes."""


@dataclass(frozen=True, slots=True, repr=False)
class ShapeResult:
    """The kind, dtype and shape of a value. Make one with `tensor`, `constant`, `sequence`, `map` or `optional`.

    A `shape` of () is a scalar, and None an unknown rank. A container has an `element` and that element's `dtype`;
    an optional has its `shape` too. A sequence has a `length` if that is known, and a map a `key` dtype.
    Contents (`array`, `values`, `items`, `present`) take no part in equality.
    """

    kind: OnnxKind = OnnxKind.UNKNOWN
    dtype: DType | None = None
    shape: tuple[Size, ...] | None = None
    sparse: bool = False
    element: ShapeResult | None = None
    length: Size | None = None
    key: DType | None = None
    array: Tensor | None = field(default=None, compare=False)
    formulas: Tensor | None = field(default=None, compare=False)
    items: tuple[ShapeResult, ...] | None = field(default=None, compare=False)
    present: bool | None = field(default=None, compare=False)

    @staticmethod
    def tensor(
        dtype: DTypeLike | None, shape: Iterable[Size | str | None] | None = None, *, sparse: bool = False
    ) -> ShapeResult:
        """A size may be an int, a Dim, a formula as text, or None if it is not known."""
        sizes = None if shape is None else tuple(map(read_size, shape))
        return ShapeResult(OnnxKind.TENSOR, _dtype(dtype), sizes, sparse)

    @staticmethod
    def constant(array: Tensor) -> ShapeResult:
        """A tensor whose contents are known. The array is not copied."""
        return ShapeResult(OnnxKind.TENSOR, _dtype(array.dtype), array.shape, array=array)

    @staticmethod
    def sequence(element: ShapeResult | None, length: Size | None = None) -> ShapeResult:
        """`element` is what all the items have in common."""
        element = element and element.without_contents()
        length = None if length == UNKNOWN else length
        return ShapeResult(OnnxKind.SEQUENCE, element.dtype if element else None, element=element, length=length)

    @staticmethod
    def sequence_of(items: Sequence[ShapeResult], dtype: DType | None = None) -> ShapeResult:
        """A sequence of exactly these items. `dtype` serves when there are none."""
        element = items[0] if items else ShapeResult.tensor(dtype)
        for item in items[1:]:
            element = element.either(item)
        kept = tuple(items) if len(items) <= MOST_VALUES and not any(item.items for item in items) else None
        return replace(ShapeResult.sequence(element, len(items)), items=kept)

    @staticmethod
    def map(key: DTypeLike | None, element: ShapeResult | None) -> ShapeResult:
        return ShapeResult(OnnxKind.MAP, element.dtype if element else None, element=element, key=_dtype(key))

    @staticmethod
    def optional(element: ShapeResult | None, present: bool | None = None) -> ShapeResult:
        dtype, shape = (element.dtype, element.shape) if element else (None, None)
        return ShapeResult(OnnxKind.OPTIONAL, dtype, shape, element=element, present=present)

    @staticmethod
    def from_type(declared: ValueType | None) -> ShapeResult:
        if isinstance(declared, TensorType):
            # Some exporters write -1 for a size that may vary.
            shape = declared.shape and [None if isinstance(s, int) and s < 0 else s for s in declared.shape]
            return ShapeResult.tensor(declared.dtype, shape, sparse=declared.sparse)
        if isinstance(declared, OptionalType):
            return ShapeResult.optional(ShapeResult.from_type(declared.element) if declared.element else None)
        if isinstance(declared, SequenceType):
            # Models give a name to a size that differs from item to item, so the name promises nothing.
            element = ShapeResult.from_type(declared.element) if declared.element else None
            return ShapeResult.sequence(element and element.map_sizes(lambda size: UNKNOWN))
        if isinstance(declared, MapType):
            return ShapeResult.map(declared.key, ShapeResult.from_type(declared.value) if declared.value else None)
        return ShapeResult()

    @staticmethod
    def from_value(value: Value) -> ShapeResult:
        """Of an array, a list, a dict or None, as they flow through a model."""
        if value is None:
            return ShapeResult.optional(None, present=False)
        if isinstance(value, list):
            return ShapeResult.sequence_of([ShapeResult.from_value(item) for item in value])
        if isinstance(value, dict):
            key = next((STRING if isinstance(key, str) else np.dtype(np.int64) for key in value), None)
            return ShapeResult.map(key, None)
        if hasattr(value, "toarray"):
            return ShapeResult.tensor(value.dtype, value.shape, sparse=True)
        return ShapeResult.constant(np.asarray(value))

    def to_type(self) -> ValueType | None:
        """As a model would declare it, with formulas as text."""
        inner = self.element.to_type() if self.element else None
        if self.kind is OnnxKind.TENSOR:
            sizes = (
                size if isinstance(size, int) else None if size == UNKNOWN else str(size) for size in self.shape or ()
            )
            return TensorType(self.dtype, None if self.shape is None else tuple(sizes), self.sparse)
        if self.kind is OnnxKind.MAP:
            return None if self.key is None else MapType(self.key, inner)
        if self.kind is OnnxKind.UNKNOWN:
            return None
        return SequenceType(inner) if self.kind is OnnxKind.SEQUENCE else OptionalType(inner)

    @property
    def dims(self) -> tuple[Size, ...]:
        """The shape, for a rule that can do nothing without it."""
        if self.shape is None:
            raise UndecidedError
        return self.shape

    @property
    def rank(self) -> int:
        """The rank, for a rule that can do nothing without it."""
        return len(self.dims)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if every size is an int."""
        known = tuple(size for size in self.shape or () if isinstance(size, int))
        return known if self.shape is not None and len(known) == len(self.shape) else None

    @property
    def is_small(self) -> bool:
        shape = self.static_shape
        return shape is not None and max((*shape, math.prod(shape))) <= MOST_VALUES

    @property
    def is_fully_known(self) -> bool:
        """Whether each element is a constant or a formula."""
        return self.array is not None or (self.formulas is not None and None not in [*self.formulas.flat])

    @property
    def values(self) -> Tensor | None:
        """A small integer or boolean tensor as an object array of int, Dim, and None where an element is unknown."""
        if self.array is not None and self.array.size <= MOST_VALUES and self.array.dtype.kind in "iub":
            return (self.array.astype(np.int8) if self.array.dtype == bool else self.array).astype(object)
        return self.formulas

    @property
    def ints(self) -> tuple[int, ...] | None:
        """The contents, flat, if they are constant."""
        return None if self.array is None else tuple(map(int, self.array.ravel().tolist()))

    @property
    def entries(self) -> tuple[Size | None, ...]:
        """The contents of a shape-like tensor, flat, with None for each unknown one. Its length must be known."""
        if self.array is not None or self.formulas is not None:
            return tuple(self.formulas.flat) if self.formulas is not None else self.ints or ()
        if not self.is_small:
            raise UndecidedError
        return (None,) * math.prod(self.static_shape or ())

    @property
    def scalar(self) -> Size | None:
        """The one element of an integer or boolean tensor, if it is known."""
        values = self.values
        return values.flat[0] if values is not None and values.size == 1 else None

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(size.symbols for size in self._sizes() if isinstance(size, Dim))) - UNKNOWN.symbols

    def _sizes(self) -> Iterator[Size | None]:
        yield from (*(self.shape or ()), self.length)
        if self.element:
            yield from self.element._sizes()

    def like(self, shape: Iterable[Size | None] | None) -> ShapeResult:
        """A tensor of this dtype and another shape."""
        return ShapeResult.tensor(self.dtype, shape)

    def astype(self, dtype: DTypeLike | None) -> ShapeResult:
        """A tensor of this shape and another dtype."""
        return ShapeResult(OnnxKind.TENSOR, _dtype(dtype), self.shape)

    def without_contents(self) -> ShapeResult:
        return self if self.array is None and self.formulas is None else replace(self, array=None, formulas=None)

    def without_shape(self) -> ShapeResult:
        """Only the kind and the dtypes."""
        return ShapeResult(self.kind, self.dtype, element=self.element and self.element.without_shape(), key=self.key)

    def with_values(self, values: Any) -> ShapeResult:
        """This tensor holding `values` (ints, Dims and Nones), if it is one whose contents are followed."""
        if self.dtype is None or self.dtype.kind not in "iub" or not self.is_small:
            return self
        formulas = np.array(values, object).reshape(self.static_shape or ())
        low, high = _integer_range(self.dtype)
        for index, item in enumerate(formulas.flat):
            if isinstance(item, int) and not low <= item <= high:
                formulas.flat[index] = None  # It wraps around.
        if all(isinstance(item, int) for item in formulas.flat):
            return replace(self, array=formulas.astype(self.dtype), formulas=None)
        return replace(self, array=None, formulas=formulas)

    def map_sizes(self, change: Callable[[Dim], Size]) -> ShapeResult:
        """With every formula passed through `change`, which may answer UNKNOWN."""

        def changed(size: Any) -> Any:
            return change(size) if isinstance(size, Dim) else size

        if self.kind is OnnxKind.TENSOR:
            shape = self.shape and tuple(map(changed, self.shape))
            if self.formulas is None:
                return self if shape == self.shape else replace(self, shape=shape)
            return self.with_values([None if (new := changed(old)) == UNKNOWN else new for old in self.formulas.flat])
        element, length = self.element and self.element.map_sizes(change), changed(self.length)
        return replace(
            self,
            shape=element.shape if element and self.kind is OnnxKind.OPTIONAL else None,
            element=element,
            length=None if length == UNKNOWN else length,
            items=self.items and tuple(item.map_sizes(change) for item in self.items),
        )

    def resolve(self, sizes: Mapping[str, Size]) -> ShapeResult:
        """With these sizes put in for symbols."""
        try:
            result = self.map_sizes(lambda size: substitute(size, sizes))
            if any(isinstance(size, int) and size < 0 for size in result._sizes()):
                raise ValueError("a size would be negative")
        except (ValueError, TypeError, ArithmeticError) as error:
            raise ShapeError(f"{self} cannot have the sizes {printable(str(dict(sizes)))}: {error}.") from None
        return result

    def either(self, other: ShapeResult) -> ShapeResult:
        """What is certain of a value that is this one or `other`."""
        return _relations().either(self, other)

    def merge(self, other: ShapeResult) -> ShapeResult:
        """What two descriptions of one value say together. Raises ShapeError if they disagree."""
        return _relations().merge(self, other)

    def is_compatible(self, other: Any) -> bool:
        """Whether some choice of sizes makes this describe `other`: a value, a shape, or another result.

        A shape is a tuple or list of ints, Dims, formulas as text and Nones. A symbol has one value throughout.
        """
        return _relations().is_compatible(self, other)

    def broadcast(self, *others: ShapeResult) -> ShapeResult:
        """The tensor that an elementwise operator makes of this and `others`. Raises ShapeError if none can."""
        return _relations().broadcast_all(self, *others)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeResult) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[Any, ...]:
        # NumPy holds None equal to float64, so dtypes are compared by name.
        return self.kind, str(self.dtype), self.shape, self.sparse, self.element, self.length, str(self.key)

    def __repr__(self) -> str:
        if self.kind is OnnxKind.TENSOR:
            sizes = "..." if self.shape is None else ", ".join(printable(str(size)) for size in self.shape)
            return f"{'sparse ' * self.sparse}{dtype_name(self.dtype)}[{sizes}]"
        if self.kind is OnnxKind.MAP:
            return f"map({dtype_name(self.key)}, {self.element or '?'})"
        length = "" if self.length is None else f", length={printable(str(self.length))}"
        return "unknown" if self.kind is OnnxKind.UNKNOWN else f"{self.kind.value}({self.element or '?'}{length})"


def read_size(size: Any) -> Size:
    """A size as users and models give it. Text that is no formula is the name of a symbol."""
    if type(size) is int or type(size) is Dim:
        return size
    if size is None or (isinstance(size, str) and size in NO_NAMES):
        return UNKNOWN
    if not isinstance(size, str):
        return as_size(size)
    formula = parse_formula(size)
    return symbol(size) if formula is None else UNKNOWN if isinstance(formula, int) and formula < 0 else formula


def _dtype(dtype: DTypeLike | None) -> DType | None:
    if dtype is None:
        return None
    dtype = np.dtype(dtype)
    return STRING if dtype.kind in "SUT" else dtype


@cache
def _integer_range(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _relations() -> ModuleType:
    from onnxloom.shapes import relations  # It builds on this module.

    return relations
