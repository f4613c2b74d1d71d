"""What lowering knows of each value of one graph, and how a value passes between native code and the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from onnxloom.compiler.formulas import (
    INT64,
    Buffer,
    Expr,
    Position,
    UnsupportedError,
    dense_strides,
    flat_index,
    index_value,
)
from onnxloom.compiler.lowered import HostCall, Kind, Lowered, Port
from onnxloom.compiler.lowering.builder import Builder, Operand, buffer_filled_by
from onnxloom.compiler.lowering.registry import expect
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Dim, symbol
from onnxloom.graph.builder import Names, make_node
from onnxloom.graph.model import PRIVATE, Node, SparseTensor
from onnxloom.shapes.result import UNKNOWN, OnnxKind, ShapeResult
from onnxloom.values import Tensor


@dataclass
class Known:
    """`name` is the array that holds the value, if one does. Otherwise `recipe` may name one, after making it.

    Text is known to native code as the value `codes`. If it is `closed`, each of its strings is among the words.
    """

    result: ShapeResult
    operand: Operand | None = None
    name: str | None = None
    recipe: Callable[[], str] | None = None
    codes: str | None = None
    closed: bool = False


class Scope:
    def __init__(self, target: Target, names: Names) -> None:
        self.out, self.names = Lowered(Builder(target)), names
        self.builder = self.out.builder
        self.known: dict[str, Known] = {}
        self._changed: list[tuple[Known, Known]] = []

    def __getitem__(self, name: str) -> ShapeResult:
        return self.known[name].result

    @property
    def is_in_loop(self) -> bool:
        return bool(self.builder.depth or self.builder.batch_axes)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block fails, the arrays that it asked for are forgotten with its statements."""
        out = self.out
        tables: Sequence[dict[Any, Any]] = out.witnesses, out.shapes, out.ports, out.words
        lengths, n_calls, n_changed = [*map(len, tables)], len(out.host_calls), len(self._changed)
        try:
            with self.builder.attempt():
                yield
        except BaseException:
            del out.host_calls[n_calls:]
            for table, length in zip(tables, lengths, strict=True):
                while len(table) > length:
                    table.popitem()
            while len(self._changed) > n_changed:
                known, before = self._changed.pop()
                vars(known).update(vars(before))
            raise

    def changing(self, known: Known) -> Known:
        """Must come before any change that a failed attempt has to take back."""
        self._changed.append((known, replace(known)))
        return known

    def add_constants(self, constants: Mapping[str, Tensor | SparseTensor]) -> None:
        for name, tensor in constants.items():
            self.known[name] = Known(
                ShapeResult.constant(tensor.dense() if isinstance(tensor, SparseTensor) else tensor)
            )

    def add_array(self, name: str, result: ShapeResult) -> None:
        """A value that the host holds. Each of its sizes becomes a formula of symbols that some array shows."""
        witnesses = self.out.witnesses
        if result.kind is not OnnxKind.TENSOR:
            result = result.without_shape()
        elif result.shape is not None:
            shape, n_witnesses = list(result.shape), len(witnesses)
            for axis, size in enumerate(result.shape):
                if isinstance(size, Dim) and not size.symbols <= witnesses.keys():
                    own = size.name if size.name and size != UNKNOWN else f"{name}##{axis}"
                    shape[axis], witnesses[own] = symbol(own), (name, axis)
            result = result.like(shape)
            if len(witnesses) > n_witnesses:
                self.out.shapes[name] = tuple(shape)
        self.known[name] = Known(result, name=name)

    def call_on_host(
        self, kind: Kind, node: Node, inputs: Sequence[str], reason: str = "", bodies: tuple[Lowered, ...] = ()
    ) -> None:
        arrays = tuple(name and self.array_name(name) for name in inputs)
        self.out.host_calls.append(HostCall(kind, node, self.builder.node, arrays, reason, bodies))

    def private_step(self, kind: Kind, *inputs: str) -> str:
        """The name of what a step gives that is no node of any model."""
        output = self.names.fresh(kind.name.lower())
        self.call_on_host(kind, make_node(kind.name, inputs, [output], 1, PRIVATE), inputs)
        return output

    def measure(self, count: Operand) -> Dim:
        expect(not self.is_in_loop, "a size inside a loop depends on data")
        name = self.names.fresh("count")
        self.known[name] = Known(ShapeResult.tensor(count.dtype, ()), self.builder.reshape(count, ()))
        carrier = self.private_step(Kind.MEASURE, name)
        self.add_array(carrier, ShapeResult.tensor(None, (symbol(carrier), 0)))
        return symbol(carrier)

    def run_seed(self) -> Operand:
        self.add_array(name := self.private_step(Kind.SEED), ShapeResult.tensor(INT64, ()))
        return self.operand(name)

    def operand(self, name: str) -> Operand:
        known = self.known[name]
        result = known.result
        if known.operand is not None:
            return replace(known.operand, known=result)
        expect(result.kind in (OnnxKind.TENSOR, OnnxKind.UNKNOWN), "an input of it is no tensor")
        if result.dtype is None or result.shape is None:
            raise UnsupportedError("only a run shows the type or rank of an input of it")
        if result.array is not None:
            known.operand = self.builder.constant(result.array)
        elif is_fully_known(result):
            return replace(self.builder.compute(result.shape, lambda at: _entry(result, at)), known=result)
        else:
            expect(known.name, "it has no native form for text")
            buffer = Buffer(result.dtype, result.shape, dense=True)
            self.out.ports[buffer] = Port(str(known.name), result.shape)
            self.changing(known).operand = self.builder.whole(buffer)
        assert known.operand is not None
        return known.operand

    def array_name(self, name: str) -> str:
        """The name of an array that holds the value, which native code may have to give out."""
        known = self.known[name]
        if known.name is not None:
            return known.name
        if known.result.array is not None:
            self.out.constants[name] = known.result.array
        elif known.recipe is not None:
            name = known.recipe()
        else:
            operand = self.operand(name)
            buffer = buffer_filled_by(operand)
            if buffer is None or buffer in self.out.ports or buffer.array is not None:
                buffer = self.builder.copy(operand, 0)
            buffer.dense, self.out.ports[buffer] = True, Port(name, operand.shape)
        self.changing(known).name = name
        return name


def is_fully_known(result: ShapeResult) -> bool:
    formulas = result.formulas
    return result.array is not None or (formulas is not None and all(item is not None for item in formulas.flat))


def is_untyped(result: ShapeResult) -> bool:
    return result.kind in (OnnxKind.TENSOR, OnnxKind.UNKNOWN) and (result.dtype is None or result.shape is None)


def _entry(result: ShapeResult, position: Position) -> Expr:
    """An element of a small tensor of sizes."""
    assert result.formulas is not None and result.dtype is not None
    number, (first, *others) = index_value(flat_index(position, dense_strides(result.dims))), result.formulas.flat
    chosen = reduce(
        lambda rest, entry: number.apply("eq", entry[0]).select(index_value(entry[1]), rest),
        enumerate(others, 1),
        index_value(first),
    )
    return chosen.cast(result.dtype)
