"""If, Loop, Scan and SequenceMap."""

import numpy as np
import pytest

from onnxloom import Dim, ShapeError, infer_shapes
from support.models import parse, run

N, M = Dim("N"), Dim("M")
FIVE, THREE = np.ones(5, np.float32), np.ones(3, np.float32)


def branches(then, otherwise, before=""):
    text = f"""g (float[N] x, bool[] c) => (float[?] y) {{ {before}
        [choice] y = If({"chosen" if before else "c"}) <
            then_branch = t () => (float[?] a) {{ {then} }}, else_branch = e () => (float[?] b) {{ {otherwise} }}> }}"""
    return parse(text, five=FIVE, three=THREE, zero=0)


def test_what_one_branch_requires_is_not_required_of_the_model():
    shapes = infer_shapes(branches("a = Add(x, five)", "b = Relu(x)"))
    assert not shapes.constraints and str(shapes["y"]) == "float32[if_0]"
    assert shapes.resolve({"N": 3})["y"].is_compatible((3,))
    assert shapes.subgraphs["choice/then_branch"]["a"].shape == (5,)


def test_what_both_branches_say_holds():
    shapes = infer_shapes(branches("a = Add(x, five)", "b = Mul(x, five)"))
    assert shapes.allowed("N") == {1, 5} and shapes["y"].shape == (5,)


def test_a_known_condition_picks_the_branch():
    before = "n = Size(x) chosen = GreaterOrEqual(n, zero)"
    shapes = infer_shapes(branches("a = Add(x, five)", "b = Add(x, three)", before))
    assert shapes.allowed("N") == {1, 5} and shapes["y"].shape == (5,)


def test_a_branch_that_cannot_run_is_only_noted():
    shapes = infer_shapes(branches("a = Add(three, five)", "b = Relu(x)"))
    assert shapes["y"].shape == (N,) and "can never run" in shapes.notes[0].message
    with pytest.raises(ShapeError):
        infer_shapes(branches("a = Add(three, five)", "b = Mul(three, five)"))


def loop(body, count="n", condition="", outputs="y, stack"):
    text = f"""g (float[N] x, float[M] z, int64 limit, bool go) => (float[?] y, float[?, ?] stack) {{
        n = Size(z)
        [loop] {outputs} = Loop({count}, {condition}, x) <body =
            b (int64 i, bool on, float[?] s) => (bool more, float[?] next, float[?] row) {{
            more = Identity(on) {body} }}> }}"""
    return parse(text, five=FIVE, twice=2, yes=True)


def check_against_runs(model):
    shapes = infer_shapes(model)
    for n, m, limit in ((1, 0, 0), (5, 1, 3), (1, 3, 1), (5, 2, 2)):
        feeds = {"x": FIVE[:n], "z": FIVE[:m], "limit": np.array(limit), "go": np.array(True)}
        for name, value in zip(("y", "stack"), run(model, feeds), strict=True):
            assert shapes[name].resolve({"N": n, "M": m}).is_compatible(value)
            assert shapes.resolve({"N": n, "M": m})[name].is_compatible(value)
    return shapes


@pytest.mark.parametrize("condition", ["", "yes"])
def test_a_loop_with_a_known_count(condition):
    shapes = check_against_runs(loop("next = Add(s, x) row = Concat<axis=0>(s, z)", condition=condition))
    assert (shapes["y"].shape, shapes["stack"].shape) == ((N,), (M, M + N))


def test_a_loop_that_may_stop_early():
    shapes = check_against_runs(loop("next = Relu(s) row = Relu(x)", condition="go"))
    assert str(shapes["stack"]) == "float32[loop_0, N]" and [c.condition for c in shapes.constraints] == ["loop_0 <= M"]


def test_a_state_that_grows():
    shapes = check_against_runs(loop("next = Concat<axis=0>(s, five) row = Relu(x)"))
    assert shapes["y"].shape == (N + 5 * M,)
    assert shapes.subgraphs["loop/body"]["s"].symbols.isdisjoint({"N", "M"})
    doubling = check_against_runs(loop("next = Concat<axis=0>(s, s) row = Relu(x)"))
    assert doubling["y"].symbols.isdisjoint({"N", "M"})


def test_only_a_loop_that_must_run_binds_the_model():
    body = "next = Add(s, five) row = Relu(x)"
    assert check_against_runs(loop(body, count="limit")).allowed("N") is None
    assert check_against_runs(loop(body)).resolve({"N": 3, "M": 0})["y"].shape == (3,)
    certain = check_against_runs(loop(body, count="twice"))
    assert certain.allowed("N") == {1, 5} and certain["y"].shape == (5,)


def test_scan_with_axes_and_outer_names():
    model = parse(
        """g (float[3, N] x, float[M] z, float[3] start) => (float[3] total, float[?, ?] y) {
        total, y = Scan<num_scan_inputs=1, scan_input_axes=[-1], scan_output_axes=[1], body =
            b (float[] s, float[] item) => (float[] next, float[] row) {
            next = Add(s, item) row = Concat<axis=0>(item, z) }>(start, x) }"""
    )
    for info in (*model.graph.node[0].attribute[-1].g.input, *model.graph.node[0].attribute[-1].g.output):
        info.ClearField("type")
    shapes = infer_shapes(model)
    assert (shapes["total"].shape, shapes["y"].shape) == ((3,), (M + 3, N))
    _, empty = run(model, {"x": np.ones((3, 0), np.float32), "z": FIVE, "start": THREE})
    assert (empty.shape, empty.dtype) == ((8, 0), np.float32)


def test_items_of_a_sequence_need_not_be_alike():
    model = parse(
        """g (seq(float[n]) items, float[M] z) => (seq(float[?]) y) {
        y, same = SequenceMap<body = b (float[?] item, float[?] extra) => (float[?] joined, float[?] kept) {
            joined = Concat<axis=0>(item, extra) kept = Relu(extra) }>(items, z) }"""
    )
    shapes = infer_shapes(model)
    assert (str(shapes["y"]), str(shapes["same"])) == ("sequence(float32[?])", "sequence(float32[M])")


def test_deeply_nested_loops_whose_states_change():
    nodes = "s0_next = Concat<axis=0>(s0, s0)"
    for depth in range(14):
        takes = f"int64 i{depth}, bool c{depth}, float[?] s{depth}"
        body = f"b ({takes}) => (bool c{depth}, float[?] s{depth}_next) {{ {nodes} }}"
        nodes = f"s{depth + 1}_next = Loop(n, , s{depth + 1}) <body = {body}>"
    shapes = infer_shapes(parse(f"g (int64 n, float[N] s14) => (float[?] s14_next) {{ {nodes} }}"))
    assert shapes["s14_next"].dtype == np.float32 and shapes["s14_next"].is_compatible((8,))
