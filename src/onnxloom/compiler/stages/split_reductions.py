"""Factors a reduction that is far longer than the memory it reads, such as a mean over all pairs of rows.

Threads and Ctrl-C divide a kernel between its results. A result that takes minutes alone is first computed in parts.
"""

from collections.abc import Iterator
from dataclasses import replace

from onnxloom.compiler.formulas import (
    FLOAT32,
    Axis,
    Buffer,
    Expr,
    Index,
    Reduction,
    Replacing,
    Substitution,
    product,
    read,
    typical,
)
from onnxloom.compiler.llvm.values import FLOAT64
from onnxloom.compiler.program import Program
from onnxloom.compiler.statements import Block, Statement, Write
from onnxloom.dims import symbols_of
from onnxloom.executable.abi import CYCLES_PER_TURN

_LEAST_RATIO = 16


def split_reductions(program: Program) -> Program:
    return program.map_blocks(lambda block, _: _split(block))


def _split(block: Block) -> Iterator[Statement]:
    for statement in block:
        if isinstance(statement, Write) and _outgrows_its_inputs(statement):
            yield from _in_two_steps(statement)
        else:
            yield statement


def _outgrows_its_inputs(write: Write) -> bool:
    sizes = [axis.size for axis in write.reduced_axes]
    if len(sizes) < 2 or not (symbols_of(*sizes) or typical(product(sizes)) > CYCLES_PER_TURN):
        return False
    largest = max((typical(product(buffer.shape)) for buffer in write.reads()), default=1)
    return typical(product(sizes)) > _LEAST_RATIO * max(largest, typical(product(axis.size for axis in write.axes)))


def _in_two_steps(write: Write) -> tuple[Write, Write]:
    whole = next(part for part in write.parts if part.op == "reduce")
    kind, (first, *others) = whole.detail
    axes = [Axis(axis.size) for axis in (*write.axes, first)]
    moved = Substitution({old: Index.of(new) for old, new in zip((*write.axes, first), axes, strict=True)})
    part = Expr("reduce", whole.dtype, (moved.expr(whole.args[0]),), Reduction(kind, tuple(others)))
    parts = Buffer(whole.dtype, tuple(axis.size for axis in axes), dense=True)
    term = read(parts, map(Index.of, (*write.axes, first)))
    term = term.cast(FLOAT64) if (kind, term.dtype) == ("add", FLOAT32) else term
    total = Expr("reduce", term.dtype, (term,), Reduction(kind, (first,))).cast(whole.dtype)
    return (
        Write(write.nodes, parts, tuple(map(Index.of, axes)), tuple(axes), part, after=write.after),
        replace(write, value=Replacing(whole, total).expr(write.value)),
    )
