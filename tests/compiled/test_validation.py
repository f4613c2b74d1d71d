"""The validator names what a faulty stage did to a program."""

from dataclasses import replace

import pytest

from onnxloom.compiler.stages.hoist import hoist
from onnxloom.compiler.statements import Guard, Measure, Move, While, Write
from onnxloom.compiler.validation import InvalidProgramError, validate
from support.models import parse
from support.programs import found, program_before

PICKING = parse("g (float[N, 3] x, bool[N] m) => (y) { e = Exp(x) y = Compress <axis = 0> (e, m) }")
GROWING = parse("""g (float[N] x, int64 n) => (y) {
    y = Loop(n, , x) <body = b (int64 i, bool go, s) => (on, t) { on = Identity(go) t = Concat <axis = 0> (s, x) }>
}""")


def without(program, statement):
    return replace(program, body=tuple(own for own in program.body if own is not statement))


@pytest.mark.parametrize(
    ("model", "kind", "position", "fault"),
    [
        (PICKING, Write, 0, "Compress.* reads what nothing wrote"),
        (PICKING, Measure, 0, r"needs the sizes \['m0'\]"),
        (PICKING, Guard, -1, "comes before its guard"),
        (GROWING, Move, 0, "(needs the sizes|has a variable with no first value|reads what nothing wrote)"),
    ],
)
def test_a_statement_that_was_dropped(model, kind, position, fault):
    program = program_before(hoist, model)
    validate(program)
    with pytest.raises(InvalidProgramError, match=f"after fuse, the .*{fault}"):
        validate(without(program, found(program, kind)[position]), "fuse")


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda write: replace(write, axes=write.axes[1:]), "has an index that no loop runs over"),
        (lambda write: replace(write, indices=write.indices[1:]), "lacks an index for each axis"),
        (lambda write: replace(write, value=write.value.apply("eq", 0)), "stores another type"),
    ],
)
def test_a_nest_that_was_broken(change, fault):
    program = program_before(hoist, PICKING)
    first = found(program, Write)[0]
    with pytest.raises(InvalidProgramError, match=f"Exp.* {fault}"):
        validate(replace(program, body=tuple(change(own) if own is first else own for own in program.body)))


def test_a_size_of_a_loops_body_is_unknown_before_the_loop():
    program = program_before(hoist, GROWING)
    (loop,) = found(program, While)
    with pytest.raises(InvalidProgramError, match="needs the sizes"):
        validate(replace(program, body=(*loop.body, *program.body)))
