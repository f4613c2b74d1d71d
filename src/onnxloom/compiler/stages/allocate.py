"""Gives each buffer of a region its memory: a slot of the arena, which it shares with those never alive beside it.

A slot is laid out when the region starts, for the sizes that are known then. A buffer whose size comes later, or counts
only in a branch or a loop, gets an `Allocate`, which may enlarge its slot.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from onnxloom.compiler.formulas import Buffer
from onnxloom.compiler.kernels import THREADS, Kernel, Strips
from onnxloom.compiler.program import Program, Region
from onnxloom.compiler.stages.slots import assign_slots
from onnxloom.compiler.statements import Allocate, Block, If, Measure, Move, Statement, While, walk
from onnxloom.dims import symbols_of

# The branches and loops around a statement, each by its statement and a number for the branch.
Path = tuple[tuple[Statement, int], ...]


def allocate(program: Program) -> Program:
    return program.map_regions(lambda region: _Allocator(region).allocated())


def entry_strips(region: Region) -> list[Strips]:
    """Those whose height is known when the region starts."""
    found = (statement.strips for statement in region.body if isinstance(statement, Kernel) and statement.strips)
    return [strips for strips in found if symbols_of(*strips.height.sizes) <= region.witnesses.keys()]


def entry_symbols(region: Region) -> set[str]:
    return {THREADS, *region.witnesses, *(name for s in entry_strips(region) for name in (s.name, s.last_name))}


def early_outputs(region: Region) -> list[Buffer]:
    """Those that the host can allocate before the run. It copies the others out of the arena afterwards."""
    return [
        buffer
        for buffer, port in region.outputs.items()
        if port.rank is None and symbols_of(*port.shape, *buffer.shape) <= region.witnesses.keys()
    ]


class _Allocator:
    def __init__(self, region: Region) -> None:
        self.region = region
        # The buffers of each step in the order of the text, and the steps of each loop, the inner ones first.
        self.steps: list[list[Buffer]] = []
        self.loops: list[range] = []
        # Of the innermost block that holds all of a buffer's uses.
        self.paths: dict[Buffer, Path] = {}
        # How many steps there are up to the end of each statement.
        self.stops: dict[Statement, int] = {}

    def allocated(self) -> Region:
        region, statements = self.region, list(walk(self.region))
        self._note_block(region.body, ())
        self._note([buffer for buffer in region.outputs if buffer in self.paths], ())
        moves = [pair for own in statements if isinstance(own, Move) for pair in own.buffers.items()]
        aliases = {own.buffer: own.extends for own in statements if isinstance(own, Allocate) and own.extends}
        variables = dict.fromkeys(variable for variable, _ in moves)
        sources = dict.fromkeys(source for _, source in moves if source not in variables and source not in aliases)
        constants = (buffer for buffer in self.paths if buffer.array is not None)
        measured = (own.source for own in statements if isinstance(own, Measure))
        outside = {*region.inputs, *region.aliases, *early_outputs(region), *constants, *measured}
        slots, sizes = assign_slots(self.steps, self.loops, {*outside, *variables, *sources, *aliases})
        # What swaps its memory cannot share it.
        slots |= {buffer: slot for slot, buffer in enumerate((*variables, *sources), len(sizes))}
        slots |= {alias: slots[variable] for alias, variable in aliases.items()}
        entry, late = entry_symbols(region), defaultdict[Path, dict[Buffer, int]](dict)
        for step, buffers in enumerate(self.steps):
            for buffer in buffers:
                if buffer in slots and buffer not in variables and buffer not in aliases:
                    path, symbols = self.paths[buffer], symbols_of(*buffer.shape)
                    if not symbols <= entry or (path and (symbols or buffer in sources)):
                        late[path].setdefault(buffer, step)
        return replace(region, body=tuple(self._with_allocations(region.body, (), late)), slots=slots)

    def _note_block(self, block: Block, path: Path) -> None:
        for statement in block:
            if isinstance(statement, Kernel):
                for call in statement.calls:
                    self._note(call.buffers, path)
                # An empty result has no calls, and its readers still take its address.
                self._note([] if statement.calls else [statement.result], path)
            else:
                self._note([*statement.reads(), *statement.writes()], path)
            if isinstance(statement, If):
                for number, branch in enumerate(statement.blocks):
                    self._note_block(branch, (*path, (statement, number)))
            elif isinstance(statement, While):
                inside = (*path, (statement, 0))
                self._note_block(statement.preheader, inside)
                first = len(self.steps)
                self._note_block(statement.body, inside)
                self._note([*statement.reads(), *statement.writes()], path)
                self.loops.append(range(first, len(self.steps)))
            self.stops[statement] = len(self.steps)

    def _note(self, buffers: list[Buffer], path: Path) -> None:
        if buffers:
            self.steps.append(buffers)
        for buffer in buffers:
            common = self.paths.get(buffer, path)
            while common != path[: len(common)]:
                common = common[:-1]
            self.paths[buffer] = common

    def _with_allocations(
        self, block: Block, path: Path, late: Mapping[Path, dict[Buffer, int]]
    ) -> Iterator[Statement]:
        """`late` has each block's buffers, in the order of the steps that first use them. It is emptied."""
        waiting = late[path]
        for statement in block:
            while waiting and next(iter(waiting.values())) < self.stops[statement]:
                del waiting[buffer := next(iter(waiting))]
                yield Allocate(statement.nodes, buffer, after=statement.after)
            if isinstance(statement, If):
                then, otherwise = (
                    tuple(self._with_allocations(branch, (*path, (statement, number)), late))
                    for number, branch in enumerate(statement.blocks)
                )
                yield replace(statement, then=then, otherwise=otherwise)
            else:
                inside = (*path, (statement, 0))
                yield statement.map_blocks(partial(self._with_allocations, path=inside, late=late))
