"""The compiler's way in: from a simplified graph and the types of its inputs to a program that is ready to encode."""

import os
from collections.abc import Callable, Sequence

from onnxloom.compiler.lower import lower
from onnxloom.compiler.program import Program
from onnxloom.compiler.stages.allocate import allocate
from onnxloom.compiler.stages.byte_tables import tabulate_bytes
from onnxloom.compiler.stages.donate import donate
from onnxloom.compiler.stages.fuse import fuse
from onnxloom.compiler.stages.hoist import hoist
from onnxloom.compiler.stages.layout import lay_out
from onnxloom.compiler.stages.partition import partition
from onnxloom.compiler.stages.rows import find_rows
from onnxloom.compiler.stages.schedule import schedule
from onnxloom.compiler.stages.split_reductions import split_reductions
from onnxloom.compiler.stages.tile import tile
from onnxloom.compiler.statements import Guard
from onnxloom.compiler.targets.target import Target
from onnxloom.compiler.validation import validate
from onnxloom.dims import Dim, abbreviating
from onnxloom.executable.format import Variant
from onnxloom.graph.model import Graph
from onnxloom.passes.purity import OwnOperators

STAGES: tuple[Callable[[Program], Program], ...] = (
    hoist,
    partition,
    find_rows,
    fuse,
    split_reductions,
    lay_out,
    tabulate_bytes,
    tile,
    donate,
    schedule,
    allocate,
)


def lower_variant(graph: Graph, variant: Variant, own: OwnOperators, target: Target, *, may_guess: bool) -> Program:
    """`variant` describes the graph's inputs and then its outer names. The program's may hold more sizes equal."""
    with abbreviating():
        program = lower(graph, variant, own, target, may_guess=may_guess)
        merged = _with_equal_symbols(variant, [item for item in program.body if isinstance(item, Guard)])
        return program if merged == variant else lower(graph, merged, own, target, may_guess=may_guess)


def run_stages(program: Program, last: Callable[[Program], Program] = allocate) -> Program:
    """The tests have every stage's result validated."""
    validates = bool(os.environ.get("ONNXLOOM_VALIDATE"))
    if validates:
        validate(program, "lower")
    with abbreviating():
        for stage in STAGES[: STAGES.index(last) + 1]:
            program = stage(program)
            if validates:
                validate(program, stage.__name__)
    return program


def _with_equal_symbols(variant: Variant, guards: Sequence[Guard]) -> Variant:
    """With one symbol for those that the guards need equal, which shows that several inputs have the same rows."""
    first = {size: size for x in variant if x for size in x[1] if isinstance(size, str)}
    for guard in guards:
        names = [size.name for size in guard.condition.sizes if isinstance(size, Dim) and size.name in first]
        if guard.condition.kind == "equal" and len(names) == 2 and guard.elements == 1:
            kept, dropped = sorted(first[name] for name in names if name)
            if kept != dropped:
                first = {name: kept if leader == dropped else leader for name, leader in first.items()}
    return tuple(x and (x[0], tuple(first[s] if isinstance(s, str) else s for s in x[1])) for x in variant)
