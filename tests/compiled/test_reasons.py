"""Whatever the compiled engine leaves to NumPy, it says why."""

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.lowering import movement
from support.models import assert_same, parse, run
from support.native import normal

LISTED = "g (float[N] x) => (y) { n = Neg(x) y = SplitToSequence(n) }"


def reasons(session, feeds):
    return {cost.operator: cost.reason for cost in session.profile(feeds, runs=1).nodes if cost.reason}


def test_profile_and_show_give_the_reason():
    session = onnxloom.InferenceSession(model := parse(LISTED))
    assert reasons(session, {"x": normal(4)}) == {"SplitToSequence": "the compiler has no rule for this operator"}
    assert "no rule for this operator" in " ".join(str(session.profile({"x": normal(4)})).split())
    assert "no rule for this operator" in " ".join(str(onnxloom.show(model)).split())


def test_a_run_that_breaks_a_guard_names_it_and_demotes_no_other():
    model = parse("g (float[N, 2] x, float[M, 2] z) => (y) { y = Slice(x, three, five) }", three=[-3], five=[5])
    session = onnxloom.InferenceSession(model)
    for rows in (9, 2, 9):
        feeds = {"x": normal(rows, 2), "z": normal(1, 2)}
        assert_same(session.run(None, feeds), run(model, feeds))
    assert not reasons(session, feeds)


@pytest.mark.parametrize("error", [ValueError, IndexError, ZeroDivisionError])
def test_a_fault_of_the_compiler_is_not_taken_for_a_refusal(compilations, monkeypatch, error):
    def broken(*_):
        raise error("a bug")

    monkeypatch.setattr(movement, "_starts", broken)
    model, feeds = parse("g (float[N] x) => (y) { y = Concat <axis = 0> (x, x) }"), {"x": normal(3)}
    with pytest.warns(RuntimeWarning, match="The compiler failed .*a bug"):
        session = onnxloom.InferenceSession(model)
    assert_same(session.run(None, feeds), run(model, feeds))
    assert "a bug" in reasons(session, feeds)["Concat"]


def test_a_failing_kernel_of_the_user_is_called_once(engine):
    calls = []

    def failing(x):
        calls.append(x)
        raise ValueError("no")

    model = parse("g (float[N] x) => (y) { n = Neg(x) y = local.Mine(n) }")
    session = onnxloom.InferenceSession(model, engine=engine, operators={("local", "Mine"): failing})
    with pytest.raises(onnxloom.RunError, match="no"):
        session.run(None, {"x": np.ones(2, np.float32)})
    assert len(calls) == 1
