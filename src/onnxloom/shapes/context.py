"""What a rule may ask of the inference around it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from onnxloom.dims import Dim, ShapeConstraint, Size, broadcast, exact_quotient, is_nonnegative, maximum, symbols_of
from onnxloom.dims.constraints import Kind, simplified
from onnxloom.dims.dim import as_size, constant_of
from onnxloom.graph.model import Node
from onnxloom.shapes.result import UNKNOWN, ShapeResult

if TYPE_CHECKING:
    from onnxloom.shapes.scope import Scope


class Context:
    """Collects the constraints of one node. A condition that can never hold raises ValueError."""

    def __init__(self, node: Node, inputs: Sequence[ShapeResult | None], scope: Scope) -> None:
        self.node, self.scope = node, scope
        self.constraints: list[ShapeConstraint] = []
        self._inputs = inputs

    def equal(self, first: Size, *others: Size) -> Size:
        """Requires the sizes to be equal, and gives the plainest of them."""
        for other in others:
            if other != first:
                self._require("equal", first, other)
                first = min(first, other, key=self._obscurity)
        return first

    def equal_shapes(self, *shapes: Sequence[Size]) -> tuple[Size, ...]:
        """Requires the shapes to be equal, and gives the plainest form."""
        if len(set(map(len, shapes))) > 1:
            raise ValueError(f"the ranks {[len(shape) for shape in shapes]} must be equal")
        return tuple(self.equal(*column) for column in zip(*shapes, strict=True))

    def broadcast(self, *shapes: Sequence[Size]) -> tuple[Size, ...]:
        """Requires the shapes to broadcast together, and gives the result."""
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                old = result[axis]
                if old == 1:
                    result[axis] = size
                elif size != 1 and size != old:
                    result[axis] = broadcast(old, size)
                    self._require("broadcast", old, size)
        return tuple(result)

    def broadcast_to(self, shape: Sequence[Size], target: Sequence[Size]) -> None:
        """Requires `shape` to broadcast to `target` without changing it."""
        if len(shape) > len(target):
            raise ValueError(f"the shape {list(shape)} cannot be broadcast to {list(target)}")
        for size, wanted in zip(reversed(shape), reversed(target), strict=False):
            if isinstance(size, int) and size != 1:
                self.equal(wanted, size)
            elif size != wanted:
                self.one_of(size, (1, wanted))

    def at_most(self, low: Size, high: Size) -> None:
        """Requires `low <= high`."""
        self._require("at_most", low, high)

    def divisible(self, size: Size, divisor: Size) -> Size:
        """Requires `size` to be a multiple of `divisor`, and gives the quotient."""
        self._require("divisible", size, divisor)
        return size // divisor

    def one_of(self, size: Size, options: Iterable[Size]) -> None:
        self._require("one_of", size, *dict.fromkeys(options))

    def data_dependent(self, low: Size = 0, high: Size | None = None) -> Size:
        """A new symbol for a size that only the data decides, between these bounds."""
        if low == high:
            return low
        size = self.scope.walk.new_symbol(self.node)
        self.at_most(low, size)
        if high is not None:
            self.at_most(size, high)
        return size

    def sizes_in(self, shape: ShapeResult) -> tuple[Size, ...]:
        """The entries of a tensor that must hold sizes, with a new symbol for each that is unknown."""
        sizes = tuple(self.data_dependent() if entry is None else entry for entry in shape.entries)
        for size in sizes:
            if not self.is_nonnegative(size):
                self.at_most(0, size)
        return sizes

    def is_nonnegative(self, size: Size) -> bool:
        """True if that is certain. A formula such as H - 2 is, once it is the size of some tensor."""
        if is_nonnegative(size, self.scope.ranges):
            return True
        shift = constant_of(size)
        if shift >= self.scope.least_shifts.get(size - shift, shift + 1):
            return True
        sizes = (known for result in self._inputs if result for known in result.shape or ())
        return any(isinstance(known, Dim) and is_nonnegative(size - known) for known in sizes)

    def assume_nonnegative(self, size: Size) -> None:
        """Remembers, for later nodes, a fact that the formula does not show."""
        if isinstance(size, Dim) and not is_nonnegative(size):
            shift, known = constant_of(size), self.scope.least_shifts
            known[size - shift] = min(shift, known.get(size - shift, shift))

    def clipped(self, size: Size) -> Size:
        """`max(size, 0)`."""
        return size if self.is_nonnegative(size) else maximum(size, 0, ranges=self.scope.ranges)

    def steps(self, distance: Size, step: Size) -> Size:
        """How many positive steps start before `distance` is covered."""
        distance = self.clipped(distance)
        whole = exact_quotient(distance, step)
        return (distance + step - 1) // step if whole is None else whole

    def _obscurity(self, size: Size) -> tuple[bool, bool, int]:
        invented = any(name in self.scope.walk.made for name in symbols_of(size))
        return size == UNKNOWN, invented, size.weight if isinstance(size, Dim) else 0

    def _require(self, kind: Kind, *sizes: Size) -> None:
        sizes = tuple(map(as_size, sizes))
        if UNKNOWN.symbols <= symbols_of(*sizes):
            return
        verdict = ShapeConstraint(kind, sizes).holds()
        if verdict is False:
            raise ValueError(f"it needs {ShapeConstraint(kind, sizes).condition}")
        if verdict is None:
            node = self.scope.caller or self.node
            name = node.name or next(filter(None, node.outputs), "")
            self.constraints.append(simplified(ShapeConstraint(kind, sizes, name, node.op_type, str(node))))
