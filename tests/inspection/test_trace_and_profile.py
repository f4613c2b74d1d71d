"""session.trace and session.profile."""

import json
import re
import tracemalloc

import numpy as np
import pytest

import onnxloom
from onnxloom.executable.plan import Step
from onnxloom.graph.load import load_model
from onnxloom.inspection.runs.own_nodes import OwnNodes
from onnxloom.inspection.runs.profile import record_profile
from onnxloom.runtime.planner import Planner
from support.cases import CASES
from support.inspection import case_model, loop_feeds, looping
from support.models import assert_same, parse


@pytest.fixture(scope="module")
def session():
    return onnxloom.InferenceSession(looping(), engine="numpy")


def test_every_value_is_traced_by_iteration(engine):
    session = onnxloom.InferenceSession(looping(), engine=engine)
    trace = session.trace(feeds := loop_feeds(3))
    assert_same([trace["y"], trace["stack"]], session.run(None, feeds))
    assert trace["loop[1]/t"].tolist() == [98, 198]
    assert trace["loop[1]/choice.then_branch/negative"].tolist() == [-98, -198]
    assert "loop[1]/choice.else_branch/root" not in trace
    assert [value[0] for value in trace.iterations("s")] == [100, 99, 98]
    assert (trace["one"], trace.summary("loop[2]/t").minimum, trace.records["loop[2]/t"].iteration) == (1, 97, (2,))
    assert trace.first_non_finite is None
    feeds["x"][:] = 0
    assert trace["x"][0] == 100


def test_unneeded_values_are_traced_too():
    model = parse("g (float[1] x, float[1] idle) => (float[1] y) { y = Neg(x) dead = Abs(y) }")
    trace = onnxloom.InferenceSession(model).trace({"x": [2], "idle": [7]})
    assert {name: value.item() for name, value in trace.items()} == {"x": 2, "y": -2, "dead": 2, "idle": 7}


def test_loops_of_one_name_stay_apart():
    model = looping()
    model.graph.node.append(model.graph.node[0])
    model.graph.node[1].output[:] = ["y2", "stack2"]
    trace = onnxloom.InferenceSession(model, engine="numpy").trace(loop_feeds(1), names="t")
    assert list(trace) == ["y[0]/t", "y2[0]/t"]


def test_filters(session):
    feeds = loop_feeds(5)
    assert list(session.trace(feeds, names="t", iterations=2)) == ["loop[0]/t", "loop[1]/t"]
    assert list(session.trace(feeds, names=["loop[4]/*root", "y"])) == ["loop[4]/choice.else_branch/root", "y"]
    assert list(session.trace(feeds, operators="Sub", iterations={3})) == ["loop[3]/t"]
    summaries = session.trace(feeds, values=False)
    assert summaries.summary("y").maximum == 195
    with pytest.raises(onnxloom.OnnxLoomError, match="summaries only"):
        summaries["y"]


def test_filtered_values_are_not_held():
    model = parse("""g (float[N] x, int64 n) => (float[N] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[N] s) => (bool c, float[N] t) { t = Neg(s) }> }""")
    session, feeds = onnxloom.InferenceSession(model, engine="numpy"), {"x": np.ones(25_000, "f"), "n": np.array(300)}
    session.trace(feeds, iterations=0)
    for filters in ({"iterations": 2}, {"values": False}):
        tracemalloc.start()
        session.trace(feeds, **filters)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 300 * feeds["x"].nbytes / 8


def test_the_first_nan_is_found_past_the_filters(session):
    trace = session.trace(loop_feeds(9, start=4.5), iterations=1)
    found = trace.first_nan
    assert found is trace.first_non_finite
    assert (found.value.key, found.value.node) == ("loop[4]/choice.else_branch/root", "sqrt")
    assert found.inputs["t"].minimum == -0.5
    assert "First NaN: Sqrt node 'sqrt'" in str(trace)
    assert json.loads(trace.to_json())["first_nan"]["value"]["iteration"] == [4]


def test_an_infinity_comes_before_the_nan_that_it_causes():
    model = parse("g (float[1] x) => (float[1] y) { big = Log(x) y = Sub(big, big) }")
    trace = onnxloom.InferenceSession(model).trace({"x": [0]})
    assert (trace.first_non_finite.value.name, trace.first_nan.value.name) == ("big", "y")
    assert json.loads(trace.to_json())["values"][1]["summary"]["minimum"] == "-inf"


def test_a_partial_trace_ends_at_the_failing_node():
    model = parse("g (float[N] x, int64 i) => (float y) { h = Neg(x) y = Gather(h, i) }")
    session, feeds = onnxloom.InferenceSession(model), {"x": [1], "i": 5}
    with pytest.raises(onnxloom.RunError):
        session.trace(feeds)
    trace = session.trace(feeds, partial=True)
    assert (trace["h"], trace.error.operator) == (-1, "Gather")
    with pytest.raises(onnxloom.FeedError, match="no input 'z'"):
        session.trace({**feeds, "z": 1}, partial=True)


def test_bodies_are_not_counted_twice(session):
    profile = session.profile(loop_feeds(5), runs=2)
    nodes = {cost.node: cost for cost in profile.nodes}
    assert [nodes[name].calls for name in ("loop", "step", "sqrt", "negative")] == [1, 5, 3, 2]
    assert nodes["sqrt"].inside == ("loop", "choice") and "numpy" in nodes["sqrt"].kernel
    assert nodes["loop"].total_seconds == pytest.approx(profile.seconds)
    assert sum(cost.own_seconds for cost in profile.operators) == pytest.approx(profile.seconds)
    assert (nodes["step"].own_bytes, nodes["choice"].own_bytes, nodes["choice"].total_bytes) == (40, 40, 80)
    assert nodes["loop"].total_bytes == sum(cost.own_bytes for cost in profile.nodes)


def test_an_operator_inside_its_own_kind_counts_once():
    branch = "{0} () => (float[1] {0}) {{ {0} = {1} }}"
    inner = f"If(c) <then_branch = {branch.format('a', 'Neg(x)')}, else_branch = {branch.format('b', 'Abs(x)')}>"
    outer = f"If(c) <then_branch = {branch.format('d', inner)}, else_branch = {branch.format('e', 'Abs(x)')}>"
    model = parse(f"g (bool c, float[1] x) => (float[1] y) {{ y = {outer} }}")
    profile = onnxloom.InferenceSession(model, engine="numpy").profile({"c": True, "x": [1]})
    (ifs,) = (cost for cost in profile.operators if cost.operator == "If")
    assert (ifs.calls, ifs.total_seconds) == (2, pytest.approx(profile.seconds))


def test_the_chrome_trace_nests_each_step_in_its_holder(session, tmp_path):
    session.profile(loop_feeds(2)).save_chrome_trace(tmp_path / "trace.json")
    *inner, loop = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (loop["name"], loop["ph"], len(inner)) == ("loop", "X", 10)
    assert all(loop["ts"] <= event["ts"] <= event["ts"] + event["dur"] <= loop["ts"] + loop["dur"] for event in inner)


def test_a_fused_step_names_its_nodes_and_kernel():
    model = parse("g (float[1] x) => (float[1] y) { [first] h = Neg(x) [second] y = Abs(h) }")
    graph = load_model(model).graph
    plan = Planner({}).plan(graph, [Step(np.abs, ("x",), ("y",), graph.nodes, "native:abs")])
    profile = record_profile(lambda observer: plan.run([np.ones(1, np.float32)], observer), 1, OwnNodes(graph, graph))
    (cost,) = profile.nodes
    assert (cost.operator, cost.fused, cost.kernel) == ("Neg+Abs", ("first", "second"), "native:abs")
    assert "first, second" in str(profile)
    assert onnxloom.to_html(model, profile=profile).count(", fused") == 2


def test_a_profile_of_either_engine_covers_the_model(engine):
    model, feeds, _ = case_model(CASES / "exports/svc_rbf_proba_multiclass")
    profile = onnxloom.InferenceSession(model, engine=engine).profile(feeds, runs=1)
    (machine,) = (node.name for node in model.graph.node if node.op_type == "SVMClassifier")
    assert any(machine in (cost.node, *cost.fused) and cost.kernel and cost.own_bytes for cost in profile.nodes)
    assert '"heat":' in onnxloom.to_html(model, profile=profile)


def test_the_kernels_of_a_node_and_their_blocks_of_rows_are_one_call(tmp_path):
    model = parse("g (float[N,8] x) => (float[N,8] y) { [soft] y = Softmax(x) }")
    profile = onnxloom.InferenceSession(model).profile({"x": np.ones((100_000, 8), np.float32)}, runs=2)
    (cost,), (operator,) = profile.nodes, profile.operators
    assert (cost.calls, operator.calls, set(cost.kernels)) == (1, 1, {"native:reduction", "native:elementwise"})
    profile.save_chrome_trace(tmp_path / "trace.json")
    kernels = [event["args"]["kernel"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert len(kernels) > 4 and set(kernels) == set(cost.kernels)


def test_the_page_gives_a_node_the_time_of_all_its_steps():
    model = parse("g (float[1] x) => (float[1] y) { [only] y = Neg(x) }")
    graph = load_model(model).graph
    calls = [
        Step(np.abs, ("x",), ("h",), graph.nodes, "native:abs"),
        Step(np.abs, ("h",), ("y",), graph.nodes, "numpy:abs"),
    ]
    plan = Planner({}).plan(graph, calls)
    profile = record_profile(lambda observer: plan.run([np.ones(1, np.float32)], observer), 1, OwnNodes(graph, graph))
    assert (len(profile.nodes), profile.operators[0].calls) == (2, 1)
    assert re.search(r'"Profile":{"text":"[^"]*, 100.0%"', onnxloom.to_html(model, profile=profile))


def test_a_loop_around_a_loop_is_one_call_and_no_more_than_the_whole(engine):
    model = parse("""g (float[1] x, int64 n) => (float[1] y) {
        y = Loop(n, "", x) <body = outer (int64 i, bool c, float[1] s) => (bool c, float[1] t) {
            u = Loop(n, "", s) <body = inner (int64 j, bool d, float[1] v) => (bool d, float[1] w) { w = Add(v, v) }>
            t = Abs(u)
        }>
    }""")
    profile = onnxloom.InferenceSession(model, engine=engine).profile({"x": [1], "n": np.array(7)}, runs=1)
    (outer,) = (cost for cost in profile.nodes if cost.node == "y")
    assert outer.calls == 1 and outer.total_seconds == pytest.approx(profile.seconds)
    assert [cost.calls for cost in profile.operators if cost.operator == "Loop"] == [8]
