"""If. Each branch ends by writing the results or, where their shapes differ, by handing its own memory to them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxloom.compiler.formulas import Buffer, Expr
from onnxloom.compiler.lowering.builder import Builder, OpenBlock
from onnxloom.compiler.lowering.measuring import as_number
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import LowerBody, expect, lowering, pointwise, validating
from onnxloom.compiler.statements import Block, Guard, If, Move, Write
from onnxloom.dims import ShapeConstraint, Size, symbol, symbols_of
from onnxloom.errors import ShapeError
from onnxloom.graph.model import Graph, Node
from onnxloom.opset.subgraphs import check_subgraphs

_NEVER = ShapeConstraint("at_most", (1, 0))


class _Branch(NamedTuple):
    """One that can never run on these shapes has no `results`, and fails if it is taken."""

    block: OpenBlock
    results: list[Operand] | None


@lowering("If")
def if_(
    condition: Operand, *, then_branch: Graph, else_branch: Graph, node: Node, builder: Builder, lower_body: LowerBody
) -> tuple[Operand, ...]:
    with validating():
        check_subgraphs(node)
    if isinstance(known := condition.known.scalar, int):
        return tuple(lower_body(then_branch if known else else_branch, ()))
    flag = as_number(condition)
    branches = [_lowered(graph, builder, lower_body) for graph in (then_branch, else_branch)]
    valid = [branch.results for branch in branches if branch.results is not None]
    expect(valid, "neither of its branches can run")
    pairs = list(zip(valid[0], valid[-1], strict=True))
    expect(all((a.dtype, a.is_text) == (b.dtype, b.is_text) for a, b in pairs), "its branches give different types")
    if builder.batch_axes:
        return _selected(builder, flag, branches, pairs)
    test = builder.dense(flag)
    results = _Results(builder, pairs)
    then, otherwise = (results.ended(branch, side) for side, branch in enumerate(branches))
    builder.add(If((builder.node,), test, then, otherwise))
    return results.operands


def _lowered(graph: Graph, builder: Builder, lower_body: LowerBody) -> _Branch:
    try:
        with builder.attempt(), builder.inside(OpenBlock()) as block:
            return _Branch(block, lower_body(graph, ()))
    except ShapeError:
        with builder.inside(OpenBlock()) as block:
            builder.add(Guard((builder.node,), _NEVER))
        return _Branch(block, None)


def _selected(
    builder: Builder, flag: Operand, branches: Sequence[_Branch], pairs: Sequence[tuple[Operand, Operand]]
) -> tuple[Operand, ...]:
    """In a loop that runs all at once, both branches run if neither can fail."""
    for statement in (statement for branch in branches for statement in branch.block.statements):
        expect(isinstance(statement, Write) and not statement.checks_indices, "a branch of it may fail")
        builder.add(statement)
    expect(all(a.shape == b.shape and a.true_rank is b.true_rank is None for a, b in pairs), "its shapes differ")
    taken = flag.map(lambda value: value.apply("ne", 0))
    return tuple(replace(pointwise(Expr.select, taken, a, b), is_text=a.is_text) for a, b in pairs)


class _Results:
    def __init__(self, builder: Builder, pairs: Sequence[tuple[Operand, Operand]]) -> None:
        self._builder, self._pairs = builder, pairs
        # The name of each size that the branches give differently, by their two formulas.
        self._names: dict[tuple[Size, Size], str] = {}
        self._buffers = [self._buffer(*pair) for pair in pairs]
        self.operands = tuple(map(self._operand, self._buffers, pairs))

    def _size(self, first: Size, second: Size) -> Size:
        if first == second and self._builder.knows(first):
            return first
        if (first, second) not in self._names:
            self._names[first, second] = self._builder.new_symbol()
        return symbol(self._names[first, second])

    def _buffer(self, first: Operand, second: Operand) -> Buffer:
        shapes = ((1,) * (max(first.rank, second.rank) - x.rank) + x.shape for x in (first, second))
        return Buffer(first.dtype, tuple(map(self._size, *shapes)), dense=True)

    def _operand(self, buffer: Buffer, pair: tuple[Operand, Operand]) -> Operand:
        rank = self._size(*(x.rank if x.true_rank is None else x.true_rank for x in pair))
        true_rank = None if rank == len(buffer.shape) else rank
        return replace(self._builder.whole(buffer), true_rank=true_rank, is_text=pair[0].is_text)

    def ended(self, branch: _Branch, side: int) -> Block:
        builder, moved = self._builder, dict[Buffer, Buffer]()
        with builder.inside(branch.block):
            for buffer, pair in zip(self._buffers, self._pairs, strict=True):
                is_moved = not symbols_of(*buffer.shape).isdisjoint(self._names.values())
                if is_moved:
                    moved[buffer] = buffer if branch.results is None else builder.copy(pair[side], hosts=True)
                elif branch.results is not None:
                    builder.fill(buffer, builder.reshape(pair[side], buffer.shape))
            if self._names:
                sizes = {name: 0 if branch.results is None else pair[side] for pair, name in self._names.items()}
                builder.add(Move((builder.node,), sizes, moved))
        return tuple(branch.block.statements)
