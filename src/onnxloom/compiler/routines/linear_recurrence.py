"""Linear attention's recurrence. The state's columns are independent, so a strip of them takes all tokens in turn."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import Value
from onnxloom.compiler.llvm.writer import Code, Integer, Variable, Writer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

_MOST_VECTORS = 4
_STRIP_BYTES = 32 * 1024


class Layer(NamedTuple):
    """`members` queries share a head. A head has `retentions` factors for each token: 0, 1 or `key_size`."""

    dtype: DType
    members: int
    key_size: int
    value_size: int
    retentions: int
    has_rates: bool


@cache
def linear_recurrence_kernel(target: Target, layer: Layer) -> Code:
    writer = new_kernel(target)
    batch, length, heads = (argument(writer, position) for position in range(3))
    q, k, v, retention, rates, past, y, present = (writer.pointer(argument(writer, place)) for place in range(3, 11))
    strip = _Strip(writer, layer)
    n_strips, dtype = layer.value_size // strip.width, layer.dtype
    with task_loop(writer, batch * heads * n_strips) as unit:
        matrix, column = unit / n_strips, unit.binary("rem", n_strips) * strip.width
        corner = matrix * (layer.key_size * layer.value_size) + column
        with writer.loop(0, layer.key_size) as row:
            strip.set_row(row, strip.load(past, corner + row * layer.value_size))
        first = matrix / heads * length * heads + matrix.binary("rem", heads)
        with writer.loop(0, length) as token:
            place = first + heads * token
            key = writer.element(k, dtype, place * layer.key_size)
            factors = writer.element(retention, dtype, place * layer.retentions)
            change = strip.load(v, place * layer.value_size + column)
            if layer.has_rates:
                rate, recalled = writer.load(rates, dtype, place), strip.recall(key, factors)
                change = [(value - old) * rate for value, old in zip(change, recalled, strict=True)]
            queries = writer.element(q, dtype, place * (layer.members * layer.key_size))
            results = writer.element(y, dtype, place * (layer.members * layer.value_size) + column)
            strip.store(strip.update(key, factors, change, queries), results, 0)
            if layer.members > 1:
                with writer.loop(1, layer.members) as member:
                    query = writer.element(queries, dtype, member * layer.key_size)
                    strip.store(strip.recall(query, None), results, member * layer.value_size)
        with writer.loop(0, layer.key_size) as row:
            strip.store(strip.row(row), present, corner + row * layer.value_size)
    writer.ret(GO_ON)
    return writer.compile()


class _Strip:
    """Some columns of one head's state, on the stack, where they stay in the first-level cache."""

    def __init__(self, writer: Writer, layer: Layer) -> None:
        self.writer, self.layer, self.dtype = writer, layer, layer.dtype
        self.lanes = math.gcd(layer.value_size, self.writer.target.vector_bytes // self.dtype.itemsize)
        most = min(_STRIP_BYTES // (layer.key_size * self.lanes * self.dtype.itemsize), _MOST_VECTORS)
        counts = (count for count in range(1, most + 1) if layer.value_size % (count * self.lanes) == 0)
        self.width = max(counts, default=1) * self.lanes
        self.starts = range(0, self.width, self.lanes)
        self.memory = self.writer.scratch(self.dtype, layer.key_size * self.width, in_memory=True)

    def load(self, base: Value, index: Integer) -> list[Value]:
        return [self.writer.load(base, self.dtype, index + start, self.lanes) for start in self.starts]

    def store(self, vectors: Sequence[Value], base: Value, index: Integer) -> None:
        for vector, start in zip(vectors, self.starts, strict=True):
            self.writer.store(vector, base, index + start)

    def row(self, number: Integer) -> list[Value]:
        return self.load(self.memory, number * self.width)

    def set_row(self, number: Integer, vectors: Sequence[Value]) -> None:
        self.store(vectors, self.memory, number * self.width)

    def _zeros(self) -> list[Variable]:
        return [self.writer.variable(self.writer.constant(0, self.dtype).splat(self.lanes)) for _ in self.starts]

    def recall(self, key: Value, factors: Value | None) -> list[Value]:
        """The product of `key` and the state, as it will be once `factors` have decayed it."""
        writer, retentions = self.writer, self.layer.retentions if factors else 0
        # Even and odd rows have sums of their own, so that no addition waits for the one before.
        sums = [self._zeros() for _ in range(2 - self.layer.key_size % 2)]
        with writer.loop(0, self.layer.key_size, len(sums)) as first:
            for row, totals in ((first + offset, own) for offset, own in enumerate(sums)):
                weight = writer.load(key, self.dtype, row)
                if factors and retentions > 1:
                    weight *= writer.load(factors, self.dtype, row)
                _accumulate(totals, self.row(row), weight)
        found = [sum((part.get() for part in others), total.get()) for total, *others in zip(*sums, strict=True)]
        return [total * writer.load(factors, self.dtype) for total in found] if factors and retentions == 1 else found

    def update(self, key: Value, factors: Value, change: Sequence[Value], query: Value) -> list[Value]:
        """Decays the state, and adds the outer product of `key` and `change`. Gives its product with `query`."""
        writer, retentions, totals = self.writer, self.layer.retentions, self._zeros()
        factor = writer.load(factors, self.dtype) if retentions == 1 else None
        with writer.loop(0, self.layer.key_size) as row:
            if retentions > 1:
                factor = writer.load(factors, self.dtype, row)
            weight = writer.load(key, self.dtype, row)
            decayed = [old * factor if factor else old for old in self.row(row)]
            new = [multiply_add(part, weight, old) for part, old in zip(change, decayed, strict=True)]
            self.set_row(row, new)
            _accumulate(totals, new, writer.load(query, self.dtype, row))
        return [total.get() for total in totals]


def _accumulate(totals: Sequence[Variable], vectors: Sequence[Value], weight: Value) -> None:
    for total, vector in zip(totals, vectors, strict=True):
        total.set(multiply_add(vector, weight, total.get()))
