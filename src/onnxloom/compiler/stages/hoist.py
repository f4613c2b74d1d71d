"""Loop-invariant code motion: what does not change from turn to turn goes to the loop's preheader."""

from dataclasses import replace

from onnxloom.compiler.formulas import Buffer
from onnxloom.compiler.program import Program
from onnxloom.compiler.statements import (
    Block,
    ExternCall,
    Guard,
    Move,
    Statement,
    While,
    Write,
    all_writes,
    defines_symbols,
    symbols_used,
)


def hoist(program: Program) -> Program:
    return replace(program, body=_hoisted(program.body))


def _hoisted(block: Block) -> Block:
    inner_first = (statement.map_blocks(_hoisted) for statement in block)
    return tuple(_with_preheader(own) if isinstance(own, While) else own for own in inner_first)


def _with_preheader(loop: While) -> While:
    symbols = set(loop.defines())
    # A Move takes its sources' memory away, so each turn must fill them again.
    changing = {source for own in loop.body if isinstance(own, Move) for source in own.reads()}
    candidates, is_open = list[Statement](), True
    for statement in loop.body:
        if is_open and _is_invariant(statement, changing, symbols):
            candidates.append(statement)
            continue
        changing.update(all_writes(statement))
        # Nothing may pass a guard or a size that stays in the loop.
        if isinstance(statement, Guard) or defines_symbols(statement):
            is_open = False
    # A buffer that is filled piece by piece stays if any piece does, and so do its readers.
    moved: dict[Statement, None] = {}
    for statement in candidates:
        if _is_invariant(statement, changing, symbols):
            moved[statement] = None
        else:
            changing.update(statement.writes())
    return replace(loop, preheader=tuple(moved), body=tuple(own for own in loop.body if own not in moved))


def _is_invariant(statement: Statement, changing: set[Buffer], symbols: set[str]) -> bool:
    if not isinstance(statement, Write | ExternCall | Guard):
        return False
    buffers = (*statement.reads(), *statement.writes())
    is_steady = not any(buffer.is_variable or buffer in changing for buffer in buffers)
    return is_steady and symbols.isdisjoint(symbols_used(statement))
