"""Scan, Loop, If and SequenceMap."""

import numpy as np
import pytest

import onnxloom
from onnxloom.runtime import bodies
from onnxloom.runtime.planner import Planner
from onnxloom.shapes.inference import infer_graph
from support.draws import int64
from support.models import assert_same, parse, run, run_onnxruntime

RUNNING_SUM = "body = b (s, x) => (t, y) { t = Add(s, x) y = Identity(t) }"


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(("source", "target"), [(0, 0), (1, 2), (-1, 0), (2, -2), (-3, -1)])
@pytest.mark.parametrize(("read_back", "write_back"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_scan_along_any_axes_in_either_direction(source, target, read_back, write_back, engine):
    model = parse(f"""g (float[A,B] start, float[C,D,E] xs) => (last, ys) {{
        last, ys = Scan <num_scan_inputs = 1, scan_input_axes = [{source}], scan_output_axes = [{target}],
            scan_input_directions = [{read_back}], scan_output_directions = [{write_back}], {RUNNING_SUM}> (start, xs)
    }}""")
    xs = floats(2, 3, 4)
    steps = np.moveaxis(xs, source, 0)[:: -1 if read_back else 1]
    start = floats(*steps.shape[1:])
    sums = start + steps.cumsum(0)
    want = [sums[-1], np.moveaxis(sums[:: -1 if write_back else 1], 0, target)]
    assert_same(run(model, {"start": start, "xs": xs}, engine), want)


def test_scan_with_several_states_inputs_and_outputs(engine):
    model = parse("""g (float a, float[2] b, float[N] xs, float[2,N] zs) => (a2, b2, p, q, r) {
        a2, b2, p, q, r = Scan <num_scan_inputs = 2, scan_input_axes = [0, 1], scan_input_directions = [1, 0],
            scan_output_axes = [0, 1, 0], scan_output_directions = [0, 0, 1],
            body = f (s, t, x, z) => (s2, t2, u, v, w) {
                s2 = Add(s, x) t2 = Mul(t, z) u = Neg(s2) v = Sub(t2, s) w = Greater(x, a)
            }> (a, b, xs, zs)
    }""")
    feeds = {"a": floats(), "b": floats(2), "xs": floats(5), "zs": floats(2, 5)}
    assert_same(run(model, feeds, engine), run_onnxruntime(model, feeds))


def test_scan_of_scalar_strings_with_no_state(engine):
    model = parse("""g (string[N] xs) => (ys) {
        ys = Scan <num_scan_inputs = 1, scan_output_directions = [1], body = b (x) => (y) { y = Identity(x) }> (xs)
    }""")
    (ys,) = run(model, {"xs": np.array(["a", "bc"], object)}, engine)
    assert [(type(y), y) for y in ys] == [(str, "bc"), (str, "a")]


@pytest.mark.parametrize("declared", ["", "double[P,Q]"])
def test_scan_of_nothing_gives_outputs_of_the_right_shape(declared, engine):
    model = parse(f"""g (double[A,B] start, double[N,A,B] xs, double[B,C] w) => (last, ys) {{
        last, ys = Scan <num_scan_inputs = 1, scan_output_axes = [1],
            body = b (s, x) => (t, {declared} y) {{ t = Add(s, x) y = MatMul(t, w) }}> (start, xs)
    }}""")
    feeds = {"start": np.ones((2, 3)), "xs": np.ones((0, 2, 3)), "w": np.ones((3, 5))}
    assert_same(run(model, feeds, engine), [feeds["start"], np.ones((2, 0, 5))])


@pytest.mark.parametrize("lengths", [[3, 1], [0, 2], []])
def test_batched_scan_of_opset_8(lengths, engine):
    text = f"""g (int64[B] lengths, float[B,K] start, float[B,T,K] xs) => (last, ys) {{
        last, ys = Scan <num_scan_inputs = 1, directions = [1], {RUNNING_SUM}> (lengths, start, xs)
    }}"""
    start, xs = floats(len(lengths), 2), floats(len(lengths), 3, 2)
    last, ys = start.copy(), np.zeros_like(xs)
    for row, length in enumerate(lengths):
        ys[row, :length] = start[row] + xs[row, :length][::-1].cumsum(0)
        last[row] += xs[row, :length].sum(0)
    assert_same(run(parse(text, 8), {"lengths": int64(lengths), "start": start, "xs": xs}, engine), [last, ys])


def doubling_loop(controls):
    return parse(f"""g (int64 count, bool go, int32[K] start, int32 limit) => (last, seen, turns) {{
        last, seen, turns = Loop <body = b (i, c, x) => (c2, x2, y, turn) {{
            x2 = Add(x, x) top = ReduceMax <keepdims = 0> (x2) c2 = Less(top, limit) y = Identity(x) turn = Identity(i)
        }}> ({controls}, start)
    }}""")


@pytest.mark.parametrize(
    ("controls", "count", "go", "turns"),
    [
        ('count, ""', 5, False, 5),
        ('"", go', 1, True, 3),
        ("count, go", 2, True, 2),
        ("count, go", 9, True, 3),
        ("count, go", 9, False, 0),
        ("count, go", 0, True, 0),
        ('count, ""', -1, True, 0),
    ],
)
def test_loop_by_count_or_condition_or_both(controls, count, go, turns, engine):
    start = np.int32([1, 2])
    feeds = {"count": int64(count), "go": np.array(go), "start": start, "limit": np.array(10, np.int32)}
    want = [start * 2**turns, start * 2 ** np.arange(turns, dtype=np.int32)[:, None], np.arange(turns)]
    assert_same(run(doubling_loop(controls), feeds, engine), want)


def growing_loop(scanned):
    return parse(f"""g (int64 count, float[1] start) => (last, items, seen) {{
        none = SequenceEmpty()
        last, items, seen = Loop <body = b (i, c, x, s) => (c2, x2, s2, y) {{
            c2 = Identity(c) x2 = Concat <axis = 0> (x, start) s2 = SequenceInsert(s, x) y = Identity({scanned})
        }}> (count, "", start, none)
    }}""")


def test_loop_carries_values_that_grow(engine):
    ones = [np.ones(size, np.float32) for size in range(5)]
    got = run(growing_loop("i"), {"count": int64(3), "start": ones[1]}, engine)
    assert_same(got, [ones[4], ones[1:4], np.arange(3)])


def test_loop_refuses_a_scanned_output_that_grows(engine):
    with pytest.raises(onnxloom.RunError, match=r"changes shape from \[1\] to \[2\]"):
        run(growing_loop("x"), {"count": int64(3), "start": floats(1)}, engine)


def test_scan_refuses_inputs_of_different_lengths(engine):
    model = parse("""g (float[N] a, float[M] b) => (c) {
        c = Scan <num_scan_inputs = 2, body = f (x, y) => (z) { z = Add(x, y) }> (a, b)
    }""")
    with pytest.raises(onnxloom.OnnxLoomError, match="Scan"):
        run(model, {"a": floats(1), "b": floats(3)}, engine)


NESTED = """g (float[N] xs, float w, int64 count) => (ys) {
    ys = Scan <num_scan_inputs = 1, body = outer (x) => (y) {
        y = Loop <body = inner (i, c, v) => (c2, v2) {
            c2 = Identity(c)
            above = Greater(x, w)
            v2 = If (above) <then_branch = t () => (a) { a = Add(v, w) }, else_branch = e () => (b) { b = Mul(v, x) }>
        }> (count, "", x)
    }> (xs)
}"""
NESTED_FEEDS = {"xs": np.float32([2, 5]), "w": np.array(3, np.float32), "count": int64(2)}


def test_bodies_see_outer_names_at_any_depth(engine):
    assert_same(run(parse(NESTED), NESTED_FEEDS, engine), [np.float32([8, 11])])


def test_bodies_are_planned_at_load(monkeypatch):
    session = onnxloom.InferenceSession(parse(NESTED), engine="numpy")
    monkeypatch.delattr(Planner, "step")
    assert_same(session.run(None, NESTED_FEEDS), [np.float32([8, 11])])


def test_if_runs_only_the_chosen_branch(engine):
    text = """g (bool[1] safe) => (y) {
        y = If (safe) <
            then_branch = t () => (a) { a = Identity(data) }, else_branch = e () => (b) { b = Gather(data, outside) }>
    }"""
    session = onnxloom.InferenceSession(parse(text, data=floats(2), outside=int64(7)), engine=engine)
    assert_same(session.run(None, {"safe": np.array([True])}), [floats(2)])
    with pytest.raises(onnxloom.RunError, match="index 7"):
        session.run(None, {"safe": np.array([False])})


@pytest.mark.parametrize("sizes", [[], [2, 0, 3]])
def test_sequence_map_takes_sequences_tensors_and_outer_names(sizes, engine):
    model = parse("""g (seq(float[N]) xs, seq(float[N]) zs, float k, float w) => (ys, shapes) {
        ys, shapes = SequenceMap <body = b (x, z, factor) => (y, shape) {
            scaled = Mul(x, factor) y = Sum(scaled, z, w) shape = Shape(x)
        }> (xs, zs, k)
    }""")
    xs = [floats(size) for size in sizes]
    feeds = {"xs": xs, "zs": xs, "k": np.array(2, np.float32), "w": np.array(1, np.float32)}
    assert_same(run(model, feeds, engine), [[3 * x + 1 for x in xs], [int64([size]) for size in sizes]])


def test_a_loop_without_a_turn_infers_its_stacks_once_for_each_shape(monkeypatch):
    calls = []
    monkeypatch.setattr(bodies, "infer_graph", lambda *given, **named: calls.append(1) or infer_graph(*given, **named))

    def looping(stacked=""):
        outputs, results, node = ("last, y", "on, t, made", f"made = {stacked}") if stacked else ("last", "on, t", "")
        text = f"""g (int64 n, float[N] x, int64[1] size, float[1] scale) => ({outputs}) {{
            {outputs} = Loop <body = b (i, go, s) => ({results}) {{
                on = Identity(go) t = Add(s, x) {node}
            }}> (n, "", x)
        }}"""
        return onnxloom.InferenceSession(parse(text), engine="numpy")

    def shape(session, x, size=1, scale=1):
        return session.run(None, {"n": int64(0), "x": x, "size": int64([size]), "scale": np.float32([scale])})[-1].shape

    assert shape(looping(), floats(3)) == (3,)
    assert not calls
    tiled = looping("Tile(t, size)")
    assert [shape(tiled, floats(3) + turn, size=2) for turn in range(3)] == [(0, 6)] * 3
    assert len(calls) == 1
    assert [shape(tiled, floats(3), size=4), shape(tiled, floats(5), size=2)] == [(0, 12), (0, 10)]
    resized = looping('Resize(t, "", scale)')
    assert [shape(resized, floats(3), scale=scale) for scale in (2, 3)] == [(0, 6), (0, 9)]
