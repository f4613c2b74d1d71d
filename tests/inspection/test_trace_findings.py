"""What a trace blames: infinities that matter, float16 overflows, and compiled code that answers otherwise."""

import json
import pickle

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.lowering.registry import lowering
from support.models import assert_same, parse

LOW = np.float32(-np.inf)
KEEP = {"keep": np.array([True, True, False])}


def traced(text, feeds, **stored):
    return onnxloom.InferenceSession(parse(text, **stored), engine="numpy").trace(feeds)


def attention(x, keep=KEEP["keep"]):
    text = """g (float[3] x, bool[3] keep) => (float[3] y) {
        mask = Where(keep, zero, low) scores = Exp(x) masked = Add(scores, mask) y = Softmax(masked) }"""
    return traced(text, {"x": x, "keep": keep}, zero=np.float32(0), low=LOW)


def test_a_mask_is_not_blamed():
    trace = attention([1, 2, 3])
    assert (trace.first_non_finite, trace.first_nan, trace.absorbed.value.name) == (None, None, "mask")
    assert "First" not in str(trace) and "No output holds NaN" in str(trace)


@pytest.mark.parametrize(("x", "nan"), [([1000, 2, 3], "y"), ([1, 2, 1000], "masked")])
def test_an_overflow_beside_a_mask_is_blamed(x, nan):
    trace = attention(x)
    assert (trace.first_non_finite.value.name, trace.first_nan.value.name) == ("scores", nan)
    assert trace.first_non_finite.reaches_output and trace.absorbed.value.name == "mask"
    assert json.loads(pickle.loads(pickle.dumps(trace)).to_json())["first_non_finite"]["value"]["name"] == "scores"


def test_a_mask_that_hides_a_whole_row_is_blamed():
    trace = attention([1, 2, 3], np.zeros(3, bool))
    assert (trace.first_non_finite.value.name, trace.first_nan.value.name, trace.absorbed) == ("mask", "y", None)


def test_an_overflow_in_a_masked_tensor_is_blamed():
    text = """g (float[3] x, bool[3] keep) => (float[3] y) {
        masked = Where(keep, x, low) scaled = Mul(masked, big) y = Softmax(scaled) }"""
    trace = traced(text, {"x": [1, 1e30, 1], **KEEP}, low=LOW, big=np.float32(1e30))
    assert trace.first_non_finite.value.name == "scaled"


def test_an_imputed_nan_yields_to_one_that_reaches_the_output():
    text = "g (float[2] x) => (float[2] y) { gap = IsNaN(x) filled = Where(gap, one, x) y = Sqrt(filled) }"
    harmless, harmful = (traced(text, {"x": [np.nan, other]}, one=np.float32(1)) for other in (4, -4))
    assert (harmless.first_nan.value.name, harmless.first_nan.reaches_output) == ("x", False)
    assert "It reaches no output" in str(harmless)
    assert harmful.first_non_finite is harmful.first_nan and harmful.first_nan.value.name == "y"


def test_blame_passes_through_a_scan_and_a_sequence():
    text = """g (float[3] x, bool[3] keep) => (seq(float[3]) y) {
        mask = Where(keep, x, low) idle = Softmax(mask) logs = Log(x)
        each = Scan(logs) <num_scan_inputs = 1, body = b (float item) => (float out) { out = Neg(item) }>
        y = SequenceConstruct(each, idle) }"""
    assert traced(text, {"x": [1, 0, 1], **KEEP}, low=LOW).first_non_finite.value.name == "logs"


def test_an_own_operator_runs_once():
    calls, model = [], parse("g (float[1] x) => (float[1] y) { big = Log(x) y = local.Twice(big) }")
    operators = {("local", "Twice"): lambda x: calls.append(x) or x * 2}
    trace = onnxloom.InferenceSession(model, engine="numpy", operators=operators).trace({"x": [0]})
    assert (len(calls), trace.first_non_finite.value.name) == (1, "big")


def test_a_failure_in_a_loop_keeps_its_iteration():
    model = parse("""g (float[5] x, int64 n) => (float[?] y) { [loop] y = Loop(n, "") <body =
        b (int64 i, bool c) => (bool c, float item) { twice = Add(i, i) item = Gather(x, twice) }> }""")
    session = onnxloom.InferenceSession(model, engine="numpy")
    failure = session.trace({"x": np.ones(5), "n": 9}, iterations=1, partial=True).failure
    assert (failure.key, failure.inputs["twice"].maximum) == ("loop[3]/item", 6)
    assert [record.key for record in failure.turn] == ["loop[3]/i", "loop[3]/c", "loop[3]/twice"]


def halves():
    text = """g (float16[2] x) => (float16[2] y, float16[2] z) {
        [square] big = Mul(x, x) [root] y = Sqrt(big) [shift] z = Add(big, w) }"""
    return parse(text, w=np.float16(1)), {"x": np.float16([3, 300])}


def test_a_float16_trace_has_the_models_names_and_the_values_that_flow(engine):
    model, feeds = halves()
    session = onnxloom.InferenceSession(model, engine=engine)
    trace = session.trace(feeds)
    assert {key: r.node for key, r in trace.records.items()} == {
        "x": "",
        "w": "",
        "big": "square",
        "y": "root",
        "z": "shift",
    }
    assert_same(trace["big"], np.float32([9, 90_000]))
    assert_same([trace["y"], trace["z"]], session.run(None, feeds))
    assert [(o.value.name, o.count, o.peak) for o in trace.overflows] == [("big", 1, 90_000), ("z", 1, 90_001)]
    assert "2 float16 values would pass 65,504" in str(trace) and "_float32" not in trace.to_json()
    assert trace.first_non_finite.value.node == "shift" and trace.compiled_fault is None
    assert len(session.trace(feeds, names="y").overflows) == 2
    assert not session.trace({"x": np.float16([3, 255])}).overflows


def test_a_float16_profile_has_the_models_nodes(engine):
    model, feeds = halves()
    profile = onnxloom.InferenceSession(model, engine=engine).profile(feeds, runs=1)
    assert {name for cost in profile.nodes for name in (cost.node, *cost.fused)} == {"square", "root", "shift"}
    assert {cost.calls for cost in profile.nodes} == {1} and not any("Cast" in c.operator for c in profile.operators)


def test_a_fault_in_compiled_code_is_found(compilations, monkeypatch):
    text = """g (float[N] x) => (float[N] y) {
        a = Neg(x) b = Tanh(a) [wrong] c = Abs(b) d = Exp(c) side = Sin(x) e = Add(d, side) y = Mul(e, e) }"""
    model, feeds = parse(text), {"x": np.float32([1, 2, 3])}
    assert onnxloom.InferenceSession(model).trace(feeds).compiled_fault is None
    find, model.graph.name = lowering.lookup, "not in the cache"
    monkeypatch.setattr(lowering, "lookup", lambda domain, op, at: find(domain, "Sqrt" if op == "Abs" else op, at))
    session = onnxloom.InferenceSession(model)
    assert np.isnan(session.run(None, feeds)[0]).all()
    trace = session.trace(feeds, names="y", values=False)
    fault = trace.compiled_fault
    assert (fault.output, fault.node, fault.name, fault.gap.count) == ("y", "wrong", "c", 3)
    assert "wrong" in fault.fused and fault.kernels[0].startswith("native:")
    assert "The compiled engine departs at Abs node 'wrong'" in str(trace) and "No value holds" not in str(trace)
    assert "compiled code differs" in onnxloom.to_html(model, trace=trace)


def test_random_outputs_are_no_fault():
    model = parse("g (float[9] x) => (float[9] y) { noise = RandomNormalLike(x) y = Add(x, noise) }")
    assert onnxloom.InferenceSession(model).trace({"x": np.ones(9)}).compiled_fault is None


def test_engines_that_part_by_a_rounding_step_are_told_from_a_fault(compilations, monkeypatch):
    text = """g (float[N] x, float[N] tiny) => (float[N] y) { nudge = Abs(tiny) moved = Add(x, nudge)
        [round] q = QuantizeLinear(moved, scale) y = DequantizeLinear(q, scale) }"""
    find = lowering.lookup
    monkeypatch.setattr(lowering, "lookup", lambda domain, op, at: find(domain, "Neg" if op == "Abs" else op, at))
    trace = onnxloom.InferenceSession(parse(text, scale=np.float32(0.5))).trace({"x": [0.25], "tiny": [2e-7]})
    assert (trace.compiled_fault.node, trace.compiled_fault.is_rounding) == ("round", True)
    assert "which is no fault" in str(trace)
