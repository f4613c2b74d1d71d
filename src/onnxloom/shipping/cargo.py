"""A model compiled for a target, with nothing left to a session."""

from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnxloom.compiler.constants import Constants
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.lowered import Lowered
from onnxloom.compiler.pipeline import compile_lowered
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import TooComplexError
from onnxloom.errors import ModelError, listed
from onnxloom.executable.format import Executable
from onnxloom.executable.signature import Signature
from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.model import Model
from onnxloom.runtime.model import ParsedModel
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import TensorType

_MOST_LISTED = 200


class Cargo(NamedTuple):
    """`weights` is the executable's one bank, in a `folder` for scratch files. `results` describes its outputs."""

    model: Model
    signature: Signature
    executable: Executable
    functions: list[Code]
    results: tuple[ShapeResult, ...]
    target: Target
    folder: Path
    weights: Path


class _Bank:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, 0

    def write(self, data: memoryview) -> None:
        self.size += self._file.write(data)


def cargo_of(model: ModelSource, target: Target, folder: Path, *, zipmap: bool) -> Cargo:
    parsed = ParsedModel(load_model(model, briefly=True), {}, zipmap, threads=1)
    signature = parsed.signature()._replace(outputs=parsed.inferred_outputs())
    # Defaults have become constants.
    signature = signature._replace(overridable=(), input_names=tuple(arg.name for arg in signature.inputs))
    vague = (name for name, type_ in signature.needed if isinstance(type_, TensorType) and type_.shape is None)
    if names := listed(vague):
        raise ModelError(f"The model cannot be compiled ahead of a run, since it does not declare the rank of {names}.")
    try:
        lowered, variant = parsed.lowered(target)
        _check_all_native(lowered)
        with (weights := folder / "weights.bin").open("wb") as file:
            executable, functions = compile_lowered(lowered, variant, Constants(_Bank(file), {}))
    except TooComplexError:
        raise ModelError("The model cannot be compiled: the formulas of its sizes are too complex.") from None
    return Cargo(parsed.model, signature, executable, functions, lowered.results, target, folder, weights)


def _check_all_native(lowered: Lowered) -> None:
    if left := list(dict.fromkeys((call.origin, call.reason) for call in lowered.left_to_numpy())):
        lines = [f"  {node}: {reason}." for node, reason in left[:_MOST_LISTED]]
        lines += [f"  ... and {len(left) - len(lines):,} more."] * (len(left) > len(lines))
        message = "\n".join(("The model cannot be shipped, since these nodes have no native code:", *lines))
        raise ModelError(message, node=left[0][0].name, operator=left[0][0].op_type)
