"""The compiler's way in: from a simplified graph and the types of its inputs to what an executable is made of."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnxloom.compiler.build import build
from onnxloom.compiler.constants import Constants
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.lower import lower
from onnxloom.compiler.lowered import Lowered
from onnxloom.compiler.lowering.builder import Guard
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Dim, symbol
from onnxloom.executable.format import Executable, Variant
from onnxloom.graph.model import Graph
from onnxloom.passes.purity import OwnOperators
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import TensorType, ValueType


class Unlinked(NamedTuple):
    """An executable with no image yet, and no name for its first bank; and its table of functions."""

    executable: Executable
    functions: list[Code]


def declared_variant(types: Iterable[ValueType | None]) -> Variant:
    """The one that feeds have if they follow the model's declarations."""
    symbols: dict[object, str] = {}

    def size_of(size: int | str | None) -> int | str:
        is_fixed = isinstance(size, int) and size >= 0
        return size if is_fixed else symbols.setdefault(size if isinstance(size, str) else object(), f"n{len(symbols)}")  # type: ignore[return-value]

    return tuple(
        (given.dtype, tuple(map(size_of, given.shape)))
        if isinstance(given, TensorType) and given.dtype is not None and given.shape is not None
        else None
        for given in types
    )


def lower_variant(graph: Graph, variant: Variant, own: OwnOperators, target: Target) -> tuple[Lowered, Variant]:
    """`variant` describes the graph's inputs and then its outer names. The result may hold more of its sizes equal."""

    def lowered_for(variant: Variant) -> Lowered:
        results = (
            ShapeResult()
            if x is None
            else ShapeResult.tensor(x[0], (s if isinstance(s, int) else symbol(s) for s in x[1]))
            for x in variant
        )
        return lower(graph, dict(zip((*graph.input_names, *graph.outer_names), results, strict=True)), own, target)

    lowered = lowered_for(variant)
    merged = _with_equal_symbols(variant, list(lowered.builder.guards))
    return lowered if merged == variant else lowered_for(merged), merged


def compile_lowered(lowered: Lowered, variant: Variant, constants: Constants) -> Unlinked:
    target = lowered.builder.target
    program, functions = build(lowered, target, constants)
    banks = ("", *constants.borrowed)
    return Unlinked(Executable(str(target), variant, program, banks, constants.pieces, None), functions)


def _with_equal_symbols(variant: Variant, guards: Sequence[Guard]) -> Variant:
    """With one symbol for those that the guards need equal, which shows that several inputs have the same rows."""
    first = {size: size for x in variant if x for size in x[1] if isinstance(size, str)}
    for condition, elements in guards:
        names = [size.name for size in condition.sizes if isinstance(size, Dim) and size.name in first]
        if condition.kind in ("equal", "broadcast") and len(names) == 2 and elements == 1:
            kept, dropped = sorted(first[name] for name in names if name)
            if kept != dropped:
                first = {name: kept if leader == dropped else leader for name, leader in first.items()}
    return tuple(x and (x[0], tuple(first[s] if isinstance(s, str) else s for s in x[1])) for x in variant)
