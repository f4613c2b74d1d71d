"""What lowering knows of each value of a graph, and how a value passes between native code and the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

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
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.operand import Operand, buffer_filled_by
from onnxloom.compiler.lowering.registry import expect
from onnxloom.compiler.program import HostCall, Kind, Port, Program, Witness
from onnxloom.dims import Dim, symbol, symbols_of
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

    @staticmethod
    def of(operand: Operand) -> Known:
        return Known(ShapeResult.tensor(operand.dtype, operand.shape if operand.true_rank is None else None), operand)


class LoweringScope:
    """It fills in the tables of `program`."""

    def __init__(self, program: Program, names: Names, *, may_guess: bool) -> None:
        self.program, self.names = program, names
        self.builder = Builder(program.target, may_guess=may_guess)
        self.builder.tables += (program.witnesses, program.shapes, program.ports, program.words)
        self.known: dict[str, Known] = {}

    def __getitem__(self, name: str) -> ShapeResult:
        return self.known[name].result

    def changing(self, known: Known) -> Known:
        """Must come before any change that a failed attempt has to take back."""
        before = dict(vars(known))
        self.builder.undo.append(lambda: vars(known).update(before))
        return known

    def add_constants(self, constants: Mapping[str, Tensor | SparseTensor]) -> None:
        for name, tensor in constants.items():
            array = tensor.dense() if isinstance(tensor, SparseTensor) else tensor
            self.known[name] = Known(ShapeResult.constant(array))

    def add_array(self, name: str, result: ShapeResult) -> None:
        """A value that the host holds. Each of its sizes becomes a formula of known symbols, or a new one."""
        top = self.builder.blocks[0].symbols
        if result.kind is not OnnxKind.TENSOR:
            result = result.without_shape()
        elif result.shape is not None:
            shape, n_symbols = list(result.shape), len(top)
            for axis, size in enumerate(result.shape):
                if isinstance(size, Dim) and not size.symbols <= top.keys():
                    own = size.name if size.name and size != UNKNOWN else f"{name}##{axis}"
                    shape[axis], top[own] = symbol(own), None
                    self.program.witnesses[own] = Witness(name, axis)
            result = result.like(shape)
            if len(top) > n_symbols:
                self.program.shapes[name] = tuple(shape)
        self.known[name] = Known(result, name=name)

    def call_on_host(
        self, kind: Kind, node: Node, inputs: Sequence[str], reason: str = "", *, is_numeric: bool = False
    ) -> None:
        """From inside a branch or a loop, the call goes in front of it, so it may read only what the host holds."""
        arrays = tuple(name and self.array_name(name) for name in inputs)
        call = HostCall((self.builder.node,), kind, node, arrays, reason, is_numeric)
        self.builder.blocks[0].statements.append(call)

    def private_step(self, kind: Kind, *inputs: str) -> str:
        """The name of what a step gives that is no node of any model."""
        output = self.names.fresh(kind.name.lower())
        self.call_on_host(kind, make_node(kind.name, inputs, [output], 1, PRIVATE), inputs)
        return output

    def run_seed(self) -> Operand:
        self.add_array(name := self.private_step(Kind.SEED), ShapeResult.tensor(INT64, ()))
        return self.operand(name)

    def operand(self, name: str) -> Operand:
        """For a rule, which needs its rank."""
        expect(not is_untyped(self[name]), "only a run shows the type or rank of an input of it")
        return self.any_operand(name)

    def any_operand(self, name: str) -> Operand:
        known = self.known[name]
        result = known.result
        if known.operand is not None:
            return replace(known.operand, known=result)
        expect(result.kind in (OnnxKind.TENSOR, OnnxKind.UNKNOWN), "an input of it is no tensor")
        if result.dtype is None or result.shape is None:
            raise UnsupportedError("only a run shows the type or rank of an input of it")
        if result.array is not None:
            known.operand = self.builder.constant(result.array)
        elif result.is_fully_known:
            return replace(self.builder.compute(result.shape, lambda at: _entry(result, at)), known=result)
        else:
            expect(known.name, "it has no native form for text")
            buffer = Buffer(result.dtype, result.shape, dense=True)
            self.program.ports[buffer] = Port(str(known.name), result.shape)
            self.changing(known).operand = self.builder.whole(buffer)
        assert known.operand is not None
        return known.operand

    def array_name(self, name: str) -> str:
        """The name of an array that holds the value, which native code may have to give out."""
        known = self.known[name]
        if known.name is not None:
            return known.name
        if known.result.array is not None:
            self.program.constants[name] = known.result.array
        elif len(self.builder.blocks) > 1:
            raise UnsupportedError("it needs the host inside a branch or a loop")
        elif known.recipe is not None:
            name = known.recipe()
        else:
            self._give_out(self.any_operand(name), name)
        self.changing(known).name = name
        return name

    def _give_out(self, operand: Operand, name: str) -> None:
        buffer = buffer_filled_by(operand)
        is_free = buffer is not None and buffer not in self.program.ports and buffer.array is None
        if buffer is None or not is_free or not symbols_of(*operand.shape) <= symbols_of(*buffer.shape):
            buffer = self.builder.copy(operand)
        buffer.dense = True
        self.program.ports[buffer] = Port(name, operand.shape, operand.true_rank)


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
