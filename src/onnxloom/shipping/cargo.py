"""A model compiled for a target, with nothing left to a session."""

from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnxloom.compiler.encoding.constants import Constants
from onnxloom.compiler.encoding.steps import Encoder
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.pipeline import run_stages
from onnxloom.compiler.program import Program
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import TooComplexError
from onnxloom.errors import ModelError, listed
from onnxloom.executable.format import Executable, Variant
from onnxloom.executable.signature import Signature
from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.mapped import spooled
from onnxloom.graph.model import Model
from onnxloom.runtime.model import ParsedModel
from onnxloom.runtime.variants import VariantMode, declared_variant
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import TensorType

_MOST_LISTED = 200


class Cargo(NamedTuple):
    """`weights` is the constant pool of the `executables`, in a scratch `folder`. `results` describes the outputs.

    If the first executable makes guesses, the general one follows.
    """

    model: Model
    signature: Signature
    executables: tuple[Executable, ...]
    functions: list[Code]
    results: tuple[ShapeResult, ...]
    target: Target
    folder: Path
    weights: Path


class _PoolFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = 0

    def write(self, data: memoryview) -> None:
        self.size += self._file.write(data)


def cargo_of(model: ModelSource, target: Target, folder: Path, *, zipmap: bool) -> Cargo:
    parsed = ParsedModel(load_model(model, mapper=spooled), {}, zipmap, threads=1)
    signature = parsed.signature()._replace(outputs=parsed.inferred_outputs())
    # Defaults have become constants.
    signature = signature._replace(overridable=(), input_names=tuple(arg.name for arg in signature.inputs))
    vague = (name for name, type_ in signature.needed if isinstance(type_, TensorType) and type_.shape is None)
    if names := listed(vague):
        raise ModelError(f"The model cannot be compiled ahead of a run, since it does not declare the rank of {names}.")
    try:
        programs = _programs(parsed, target)
        weights = folder / "weights.bin"
        with weights.open("wb") as file:
            encoder = Encoder(target, Constants(_PoolFile(file), {}))
            executables = tuple(encoder.executable(run_stages(program)) for program in programs)
    except TooComplexError:
        raise ModelError("The model cannot be compiled: the formulas of its sizes are too complex.") from None
    return Cargo(parsed.model, signature, executables, encoder.functions, programs[0].results, target, folder, weights)


def _programs(parsed: ParsedModel, target: Target) -> list[Program]:
    usual = parsed.lowered(target)
    _check_all_native(usual)
    unshared = declared_variant((info.type for info in parsed.main.graph.inputs), VariantMode.GENERAL)
    if not usual.guesses and usual.variant == unshared:
        return [usual]
    general = parsed.lowered(target, VariantMode.GENERAL)
    _check_all_native(general)
    return [usual, general] if usual.guesses or not _are_alike(usual.variant, general.variant) else [usual]


def _are_alike(first: Variant, second: Variant) -> bool:
    """Whether they hold the same sizes equal, whatever they call them."""

    def pattern(variant: Variant) -> list[int]:
        sizes = [size for given in variant if given for size in given[1]]
        return [*map(sizes.index, sizes)]

    return pattern(first) == pattern(second)


def _check_all_native(program: Program) -> None:
    if left := list(dict.fromkeys((call.nodes[0], call.reason) for call in program.left_to_numpy())):
        lines = [f"  {node}: {reason}." for node, reason in left[:_MOST_LISTED]]
        if len(left) > _MOST_LISTED:
            lines.append(f"  ... and {len(left) - _MOST_LISTED:,} more.")
        message = "\n".join(("The model cannot be shipped, since these nodes have no native code:", *lines))
        raise ModelError(message, node=left[0][0].name, operator=left[0][0].op_type)
