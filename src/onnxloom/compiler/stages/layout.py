"""Decides where buffers lie, as far as that is a matter between kernels. The order of axes is settled in scheduling.

A convolution's NHWC layout is propagated back through its element-wise producers. A buffer that Pad or Concat would
copy becomes an alias of its place in their result, so that its writers fill that place and its readers read it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from onnxloom.compiler.formulas import Buffer, Read, Substitution
from onnxloom.compiler.program import Program, Region
from onnxloom.compiler.stages.fuse import covers
from onnxloom.compiler.statements import Block, Statement, Write, defines_symbols, walk


def lay_out(program: Program) -> Program:
    return program.map_regions(_laid_out)


def _laid_out(region: Region) -> Region:
    statements = list(walk(region))
    for write in reversed(statements):
        if isinstance(write, Write) and not write.reduced_axes:
            for load in write.loads:
                _propagate_innermost(Read(write.target, write.indices), load)
    copies: dict[Buffer, Write] = {}
    for block in (block for statement in statements for block in statement.blocks):
        copies |= _needless_copies(block, region)
    for copy in reversed(copies.values()):
        _propagate_innermost(Read(copy.target, copy.indices), copy.value.detail)
    return region.map_blocks(lambda body: _aliased(body, copies)) if copies else region


def _propagate_innermost(source: Read, place: Read) -> None:
    """Gives the buffer of `place` the innermost axis that the other has been asked for, unless it has one."""
    if source.buffer.innermost is None or source.flat or place.buffer.innermost is not None or place.buffer.dense:
        return
    axes = source.indices[source.buffer.innermost].axes
    moving = (number for number, index in enumerate(place.indices) if axes and axes[-1] in index.terms)
    place.buffer.innermost = next(moving, None)


def _needless_copies(block: Block, region: Region) -> dict[Buffer, Write]:
    """By the buffer that each copies. The place of a copy must be known, and guarded, where that buffer is written."""
    found: list[tuple[Buffer, Write]] = []
    written = set[Buffer]()
    for statement in block:
        if defines_symbols(statement):
            written.clear()
        elif isinstance(statement, Write):
            written.add(statement.target)
            if statement.target.hosts and statement.target not in region.outputs:
                source = _copied_by(statement)
                if source is not None and source in written and source not in region.outputs:
                    found.append((source, statement))
    copies: dict[Buffer, Write] = {}
    for source, copy in reversed(found):
        copies.setdefault(source, copy)
    return copies


def _copied_by(write: Write) -> Buffer | None:
    """The buffer that it copies whole, if that one's order is free."""
    if write.value.op != "read" or (buffer := write.value.detail.buffer).dense:
        return None
    return buffer if covers(write.value.detail, {axis for axis in write.axes if axis.size != 1}) else None


def _aliased(block: Block, copies: Mapping[Buffer, Write]) -> Iterator[Statement]:
    dropped = set(copies.values())
    for statement in block:
        if not isinstance(statement, Write):
            yield statement.map_blocks(lambda inner: _aliased(inner, copies))
        elif copies.keys().isdisjoint((statement.target, *statement.reads())):
            yield statement
        elif statement not in dropped:
            write, buffer = statement.rewritten(_Aliasing(copies)), statement.target
            while buffer in copies:
                copy = copies[buffer]
                write = replace(
                    write, nodes=tuple(dict.fromkeys(write.nodes + copy.nodes)), whole=False, after=copy.after
                )
                buffer = copy.target
            yield write


class _Aliasing(Substitution):
    def __init__(self, copies: Mapping[Buffer, Write]) -> None:
        super().__init__({})
        self._copies = copies

    def element(self, place: Read) -> Read:
        place = super().element(place)
        while place.buffer in self._copies:
            copy = self._copies[place.buffer]
            pairs = zip(copy.value.detail.indices, place.indices, strict=True)
            positions = {axis: index for own, index in pairs for axis in own.axes}
            place = Substitution(positions).element(Read(copy.target, copy.indices))
        return place
