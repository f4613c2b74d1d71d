"""The values that composites and gradient rules compute with. Each operation on one adds a node to its tape."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from onnxloom.errors import quoted
from onnxloom.graph.element_types import code_of
from onnxloom.opset.axes import positive_axis
from onnxloom.values import DType, Tensor, is_float

if TYPE_CHECKING:
    from onnxloom.composites.tape import Tape

# A number takes the element type of the value that it meets; a list, tuple or range holds int64.
VarLike: TypeAlias = "Var | float | Iterable[int] | None"


class UnknownShapeError(ValueError):
    """The nodes to add depend on a type, rank or size that inference cannot tell."""


@dataclass(frozen=True, slots=True, eq=False)
class Var:
    """A named value, as seen from the tape that its consumers go on."""

    tape: Tape
    name: str

    @property
    def is_sequence(self) -> bool:
        return self.tape.facts.is_sequence(self.name)

    @property
    def dtype(self) -> DType | None:
        return self.tape.facts.dtype(self.name)

    @property
    def is_real(self) -> bool:
        """Whether the value can have a gradient. One of unknown type is taken to."""
        return self.dtype is None or is_float(self.dtype)

    @property
    def known_shape(self) -> tuple[Any, ...] | None:
        """Integers and symbolic sizes, or None if even the rank is unknown."""
        return self.tape.facts.shape(self.name)

    @property
    def shape(self) -> tuple[Any, ...]:
        if (shape := self.known_shape) is None:
            raise UnknownShapeError(f"the rank of {quoted(self.name)} is unknown; declare its shape in the model")
        return shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def value(self) -> Tensor | None:
        """The contents of an integer or boolean constant."""
        return self.tape.facts.integers(self.name)

    def op(self, op_type: str, *others: VarLike, **attributes: Any) -> Var:
        return self.multi_op(op_type, 1, *others, **attributes)[0]

    def multi_op(self, op_type: str, count: int, *others: VarLike, **attributes: Any) -> list[Var]:
        inputs = [None if other is None else self.like(other) for other in others]
        return self.tape.emit(op_type, [self, *inputs], count, **attributes)

    def like(self, operand: VarLike) -> Var:
        """`operand` as a value that can meet this one."""
        if isinstance(operand, Var):
            return operand
        if isinstance(operand, Iterable):
            return self.tape.integers(operand)
        if self.dtype is None:
            return self.tape.constant(operand, np.float64).cast_like(self)
        return self.tape.constant(operand, self.dtype)

    def cast(self, dtype: DTypeLike) -> Var:
        return self if self.dtype is not None and self.dtype == dtype else self.op("Cast", to=code_of(dtype))

    def cast_like(self, other: Var) -> Var:
        return self.op("CastLike", other) if other.dtype is None else self.cast(other.dtype)

    def widened(self) -> Var:
        """A small float as float32, in which sums and counts do not overflow."""
        narrow = self.dtype is not None and self.dtype.itemsize < 4 and is_float(self.dtype)
        return self.cast(np.float32) if narrow else self

    def sizes(self, axes: Iterable[int] | None = None) -> Var:
        """The sizes of some or all axes as a vector, constant where they are known."""
        if self.known_shape is None:
            return self.op("Shape") if axes is None else self.op("Shape").op("Gather", axes)
        chosen = list(range(self.rank)) if axes is None else [positive_axis(axis, self.rank) for axis in axes]
        if all(isinstance(self.shape[axis], int) for axis in chosen):
            return self.tape.integers(self.shape[axis] for axis in chosen)
        if chosen == list(range(chosen[0], chosen[-1] + 1)):
            return self.op("Shape", start=chosen[0], end=chosen[-1] + 1)
        return self.op("Shape").op("Gather", chosen)

    def size(self, axis: int) -> Var:
        """The size of one axis as a scalar."""
        return self.sizes([axis]).op("Squeeze", [0])

    def count(self) -> Var:
        """The number of elements as a scalar."""
        shape = self.known_shape
        if shape is None or not all(isinstance(size, int) for size in shape):
            return self.op("Size")
        return self.tape.constant(math.prod(shape), np.int64)

    def reshape(self, *parts: Var | int) -> Var:
        """`parts` are sizes, or vectors of them. As in ONNX, -1 is what remains and the integer 0 keeps a size."""
        return self.op("Reshape", self.tape.vector(*parts))

    def reshape_like(self, other: Var) -> Var:
        shape = other.known_shape
        if shape is not None and shape == self.known_shape:
            return self
        if shape is not None and sum(not isinstance(size, int) for size in shape) <= 1 and 0 not in shape:
            return self.reshape(*(size if isinstance(size, int) else -1 for size in shape)).shaped_as(other)
        return self.op("Reshape", other.sizes(), allowzero=1).shaped_as(other)

    def expand_like(self, other: Var) -> Var:
        own, shape = self.known_shape, other.known_shape
        if shape is not None and shape == own:
            return self
        if own is not None and shape is not None and len(own) == len(shape):
            # Expand leaves alone the axes for which it is given 1, so their sizes need not be known.
            target = [1 if have == want else want for have, want in zip(own, shape, strict=True)]
            if all(isinstance(size, int) for size in target):
                return self.op("Expand", target).shaped_as(other)
        return self.op("Expand", other.sizes()).shaped_as(other)

    def shaped_as(self, other: Var) -> Var:
        """Records what a rule knows and inference may not: this value has the shape of `other`."""
        self.tape.facts.share_shape(self.name, other.name)
        return self

    def unsqueeze(self, *axes: int) -> Var:
        return self.op("Unsqueeze", axes) if axes else self

    def transpose(self, *order: int) -> Var:
        return self if order == tuple(range(len(order))) else self.op("Transpose", perm=order)

    def swap(self, first: int = -2, second: int = -1) -> Var:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(*order)

    def reduce(self, op_type: str, axes: Iterable[int] | None = None, keep: bool = False) -> Var:
        """A reduction over `axes`, of which None means all and an empty list none."""
        if axes is None:
            return self.op(op_type, keepdims=keep)
        return self.op(op_type, chosen, keepdims=keep) if (chosen := list(axes)) else self

    def sum(self, axes: Iterable[int] | None = None, keep: bool = False) -> Var:
        return self.reduce("ReduceSum", axes, keep)

    def pad(self, pads: VarLike, axes: VarLike, filler: VarLike = None) -> Var:
        """Pad along `axes`, of which None means all."""
        if axes is None or self.known_shape is None:
            return self.op("Pad", pads, filler, axes)
        # onnxruntime overlooks the axes of a Pad when it moves a Transpose through it, so all axes are spelled out.
        places = self.like(axes).cast(np.int64).op("Mod", self.rank)
        spelled = self.like([0] * 2 * self.rank).op("ScatterElements", concat([places, places + self.rank]), pads)
        return self.op("Pad", spelled, filler)

    def split(self, count: int, axis: int) -> list[Var]:
        return self.multi_op("Split", count, axis=axis, num_outputs=count) if count > 1 else [self]

    def take(self, index: int, axis: int = 0) -> Var:
        return self.op("Gather", self.tape.constant(index, np.int64), axis=axis)

    def equals(self, other: VarLike) -> Var:
        return self.op("Equal", other)

    def __gt__(self, other: VarLike) -> Var:
        return self.op("Greater", other)

    def __lt__(self, other: VarLike) -> Var:
        return self.op("Less", other)

    def __neg__(self) -> Var:
        return self.op("Neg")

    def __add__(self, other: VarLike) -> Var:
        return self if other == 0 else self.op("Add", other)

    def __sub__(self, other: VarLike) -> Var:
        return self if other == 0 else self.op("Sub", other)

    def __mul__(self, other: VarLike) -> Var:
        return self if other == 1 else self.op("Mul", other)

    def __truediv__(self, other: VarLike) -> Var:
        return self if other == 1 else self.op("Div", other)

    def __matmul__(self, other: Var) -> Var:
        return self.op("MatMul", other)

    def __rsub__(self, other: float) -> Var:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Var:
        return self.like(other) / self

    __radd__ = __add__
    __rmul__ = __mul__


def differs(size: Any, expected: Any) -> bool:
    """Whether two sizes of shapes are known to be unequal."""
    return isinstance(size, int) and isinstance(expected, int) and size != expected


def check_shape(x: Var | None, name: str, *sizes: Any) -> None:
    """Refuses an input that is known to have another shape. A size of None may be any."""
    if x and (x.rank != len(sizes) or any(map(differs, x.shape, sizes))):
        expected = ", ".join("?" if size is None else str(size) for size in sizes)
        raise ValueError(f"its {name} must have the shape [{expected}]")


def fixed_size(x: Var, axis: int, name: str) -> int:
    if not isinstance(size := x.shape[axis], int):
        raise UnknownShapeError(f"the size of axis {axis} of its {name} is unknown; declare it in the model")
    return size


def where(condition: Var, chosen: Var | float, other: Var | float) -> Var:
    """At least one of the choices is a value."""
    model = chosen if isinstance(chosen, Var) else other
    assert isinstance(model, Var)
    return condition.op("Where", model.like(chosen), model.like(other))


def concat(parts: Iterable[Var], axis: int = 0) -> Var:
    first, *rest = parts
    return first.op("Concat", *rest, axis=axis) if rest else first


def nonzero(x: Var) -> Var:
    """`x` with 1 for each 0: safe to divide by."""
    return where(x.equals(0), 1, x)


def arange(stop: Var) -> Var:
    return stop.like(0).op("Range", stop, 1)


def at_most(x: Var, limit: Var) -> Var:
    """The int64 `x`, by way of a look-up that fails unless all of it lies from 0 to the scalar `limit`."""
    return arange(limit + 1).op("Gather", where(x < 0, limit + 1, x))


def identity_matrix(size: Var, like: Var) -> Var:
    positions = arange(size)
    return positions.unsqueeze(1).equals(positions).cast_like(like)


def add_at(values: Var, positions: Var, length: Var) -> Var:
    """A vector of `length` zeros, with each of `values` added at its position."""
    zeros = values.like(0).op("Expand", length.unsqueeze(0))
    return zeros.op("ScatterElements", positions.reshape(-1), values.reshape(-1), reduction="add")


def zeros_like(x: Var) -> Var:
    return x.tape.map_sequences(zeros_like, x) if x.is_sequence else x.like(0).expand_like(x)


def total(first: Var, second: Var) -> Var:
    """The sum of two gradients of one value."""
    return first.tape.map_sequences(total, first, second) if first.is_sequence else first + second
