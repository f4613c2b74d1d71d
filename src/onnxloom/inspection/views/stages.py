"""What the compiler makes of a model, stage by stage."""

from dataclasses import replace

from onnxloom.compiler.pipeline import STAGES, run_stages
from onnxloom.compiler.printing.code import code_text
from onnxloom.compiler.printing.programs import program_text
from onnxloom.compiler.targets.naming import target_named
from onnxloom.compiler.validation import validate
from onnxloom.dims import TooComplexError, abbreviating
from onnxloom.errors import ModelError, OnnxLoomError, listed, quoted
from onnxloom.graph.model import Model
from onnxloom.passes.annotate import with_types
from onnxloom.runtime.model import ParsedModel
from onnxloom.runtime.variants import is_fully_declared

_MAIN_STAGES = ("graph", "loops", "schedule", "llvm", "assembly")
# The last of the compiler's functions that has run for each name. Their own names are stages too.
_LAST = {stage.__name__: stage for stage in STAGES}
_LAST |= {"loops": _LAST["tile"], **dict.fromkeys(("schedule", "llvm", "assembly"), STAGES[-1])}


def check_stage(stage: str) -> None:
    if stage not in ("graph", "lower", *_LAST):
        others = ", ".join(("lower", *(name for name in _LAST if name not in _MAIN_STAGES)))
        raise OnnxLoomError(f"There is no stage {quoted(stage)}. Name one of {listed(_MAIN_STAGES)}, or of {others}.")


def simplified_model(model: Model) -> Model:
    """With the graph that the compiler takes."""
    parsed = ParsedModel(model, {}, zipmap=True, threads=1)
    return replace(parsed.model, graph=with_types(parsed.simplified_main), functions={})


def stage_text(model: Model, stage: str, target: str | None, matmul_precision: str) -> str:
    """For feeds of the types that the model declares. With no `target`, it is what a session here would run."""
    parsed = ParsedModel(model, {}, zipmap=True, threads=1)
    if vague := listed(info.name for info in parsed.main.graph.inputs if not is_fully_declared(info.type)):
        raise ModelError(f"Only a run shows what the model compiles to: it declares no type or rank for {vague}.")
    try:
        chosen = target_named("native" if target is None else target)
        program = parsed.lowered(chosen._replace(matmul_precision=matmul_precision))
        program = program if stage == "lower" else run_stages(program, _LAST[stage])
    except TooComplexError:
        raise ModelError("The model cannot be compiled: the formulas of its sizes are too complex.") from None
    with abbreviating():
        validate(program, stage)
        if stage in ("llvm", "assembly"):
            return code_text(program, as_assembly=stage == "assembly")
        return program_text(program)
