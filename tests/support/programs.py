"""The compiler's programs, between its stages."""

from onnxloom.compiler.pipeline import STAGES, run_stages
from onnxloom.compiler.statements import walk
from onnxloom.compiler.targets.naming import target_named
from onnxloom.compiler.validation import validate
from onnxloom.dims import abbreviating
from onnxloom.graph.load import load_model
from onnxloom.runtime.model import ParsedModel

TARGET = "x86_64-linux-avx2"


def program_before(stage, model):
    program = ParsedModel(load_model(model), {}, zipmap=True, threads=1).lowered(target_named(TARGET))
    return run_stages(program, STAGES[position - 1]) if (position := STAGES.index(stage)) else program


def applied(stage, program):
    with abbreviating():
        result = stage(program)
        validate(result)
    return result


def found(program, kind):
    return [statement for statement in walk(*program.body) if isinstance(statement, kind)]


def operators_of(statement):
    return [node.op_type for node in statement.nodes]
