"""Branches and loops run inside one native call, whatever their shapes do."""

import re

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.lowering import recurrences
from onnxloom.compiler.program import Region
from support.models import assert_same, parse
from support.native import check_native, normal

GROWING = """g (int64 n, float[B, 4] x) => (y, sizes) {
    y, sizes = Loop(n, go, x) <body = b (int64 i, bool c, s) => (d, t, size) {
        t = Concat <axis = 0> (s, x) size = Size(t) d = Less(size, most)
    }>
}"""


def branch(then, otherwise, inputs="bool c, float[N] x", after="y = Identity(r)", **constants):
    text = f"""g ({inputs}) => (y) {{
        r = If(c) <then_branch = t () => (p) {{ {then} }}, else_branch = e () => (q) {{ {otherwise} }}>
        {after}
    }}"""
    return parse(text, **constants)


def both_ways(**feeds):
    return [{"c": np.array(taken), **feeds} for taken in (True, False)]


def test_a_branch_that_is_not_taken_does_not_run():
    text = """g (int64 n, float[N] x) => (s) {
        size = Size(x)
        s = Loop(n, "", zero) <body = b (int64 i, bool go, a) => (on, t) {
            on = Identity(go) inside = Less(i, size)
            v = If(inside) <
                then_branch = t () => (p) { p = Gather(x, i) }, else_branch = e () => (q) { q = Identity(zero) }>
            t = Add(a, v)
        }>
    }"""
    check_native(parse(text, zero=np.float32(0)), *({"n": np.array(60), "x": normal(size)} for size in (50, 0, 70)))


def test_the_guards_of_a_branch_count_only_if_it_is_taken():
    session = check_native(
        branch("p = Reshape(x, pairs)", "q = Unsqueeze(x, one)", pairs=[-1, 2], one=[1]),
        *both_ways(x=normal(6)),
        both_ways(x=normal(7))[1],
    )
    with pytest.raises(onnxloom.OnnxLoomError, match="Reshape"):
        session.run(None, both_ways(x=normal(7))[0])


def test_a_branch_that_can_never_run_fails_only_if_it_is_taken():
    model = branch("p = MatMul(x, w)", "q = Neg(x)", "bool c, float[3] x", w=normal(4, 4))
    taken, other = both_ways(x=normal(3))
    with pytest.raises(onnxloom.OnnxLoomError, match="MatMul"):
        check_native(model, other).run(None, taken)


@pytest.mark.parametrize("after", ["y = Identity(r)", "e = Exp(r) y = Mul(e, x)", "y = ReduceSum <keepdims = 0> (r)"])
def test_branches_may_differ_in_rank(after):
    model = branch("p = Unsqueeze(x, zero)", "q = ReduceMax <keepdims = 0> (x)", after=after, zero=[0])
    check_native(model, *both_ways(x=normal(5)), *both_ways(x=normal(1)))


def test_a_branch_gives_labels():
    model = branch(
        "p = Gather(words, x)", "q = Gather(others, x)", "bool c, int64[N] x", words=["a", "b"], others=["c", "a"]
    )
    check_native(model, *both_ways(x=np.array([1, 0, 1])))


def test_a_state_and_a_stack_grow_in_one_region(compilations):
    model = parse(GROWING, go=True, most=30_000)
    sizes = [(3, 2), (0, 5), (500, 1), (2, 0), (10**9, 40)]
    check_native(model, *({"n": np.array(turns), "x": normal(rows, 4)} for turns, rows in sizes))
    assert [type(step) for step in compilations[0].body] == [Region]


def test_states_that_trade_places_and_sizes():
    text = """g (int64 n, float[N] x, float[M] z) => (a, b, first) {
        a, b = Loop(n, "", x, z) <body = t (int64 i, bool c, p, q) => (d, u, v) {
            d = Identity(c) u = Identity(q) v = Concat <axis = 0> (p, one)
        }>
        first = Neg(x)
    }"""
    all_feeds = ({"n": np.array(turns), "x": normal(2), "z": normal(50)} for turns in range(5))
    check_native(parse(text, one=np.float32([1])), *all_feeds)


def test_a_state_shrinks_by_its_data_and_a_stack_must_keep_its_shape():
    text = """g (int64 n, float[N] x) => (y, seen) {
        y, seen = Loop(n, "", x) <body = t (int64 i, bool c, s) => (d, kept, shown) {
            d = Identity(c) large = Greater(s, zero) picked = Compress(s, large) kept = Sub(picked, one)
            shown = Identity(picked)
        }>
    }"""
    model, x = parse(text, zero=np.float32(0), one=np.float32(1)), np.float32([9, -1, 2.5, 7])
    session = check_native(model, *({"n": np.array(turns), "x": x} for turns in (1, 3, 0)))
    with pytest.raises(onnxloom.RunError, match="changes shape"):
        session.run(None, {"n": np.array(4), "x": x})


def test_what_a_loop_never_changes_does_not_run_without_a_turn():
    text = """g (int64 n, float[N] x, int64 k) => (y) {
        y = Loop(n, "", zero) <body = t (int64 i, bool c, s) => (d, u) {
            d = Identity(c) e = Gather(x, k) u = Add(s, e)
        }>
    }"""
    all_feeds = ({"n": np.array(turns), "x": normal(3), "k": np.array(k)} for turns, k in [(4, 2), (0, 9), (-1, 9)])
    check_native(parse(text, zero=np.float32(0)), *all_feeds)


def test_each_turn_draws_anew():
    text = """g (int64 n) => (y) {
        y = Loop(n, go) <body = t (int64 i, bool c) => (d, u) { u = RandomUniform <shape = [2]> () d = Less(i, n) }>
    }"""
    (y,) = onnxloom.InferenceSession(parse(text, go=True)).run(None, {"n": np.array(20)})
    assert len(np.unique(y)) == 40


def test_nested_loops_are_lowered_twice_whatever_their_depth(monkeypatch, compilations):
    body, depth = "o8 = Concat <axis = 0> (s8, x)", 8
    for i in range(depth, 0, -1):
        ports = f"(int64 i{i}, bool c{i}, s{i}) => (d{i}, o{i})"
        body = f'o{i - 1} = Loop(n, "", s{i - 1}) <body = b{i} {ports} {{ d{i} = Identity(c{i}) {body} }}>'
    tries, lowered = [], recurrences._Loop.lowered
    monkeypatch.setattr(recurrences._Loop, "lowered", lambda loop: tries.append(loop) or lowered(loop))
    model = parse(f"g (int64 n, float[2] s0, float[2] x) => (o0) {{ {body} }}")
    check_native(model, {"n": np.array(2), "s0": normal(2), "x": normal(2)})
    assert len(tries) == 2 * depth


def test_threads_join_in_when_data_makes_the_work_large():
    text = """g (int64[2] size, float[K, 64] w) => (y) {
        ones = ConstantOfShape <value = float[1] {1}> (size) e = Exp(ones) p = MatMul(e, w) y = Tanh(p)
    }"""
    feeds = {"size": np.array([3000, 200]), "w": normal(200, 64) / 100}
    one, three = (check_native(parse(text), feeds, threads=count).run(None, feeds) for count in (1, 3))
    assert_same(three, one, 0, 0)


def test_a_profile_shows_the_turns_of_a_loop_with_a_branch():
    text = """g (int64 n, float[N] x) => (y) {
        [turns] y = Loop(n, "", x) <body = b (int64 i, bool c, s) => (d, t) {
            d = Identity(c) early = Less(i, two)
            [choice] t = If(early) <
                then_branch = t () => (p) { [up] p = Exp(s) }, else_branch = e () => (q) { [down] q = Tanh(s) }>
        }>
    }"""
    profile = onnxloom.InferenceSession(parse(text, two=2)).profile({"n": np.array(5), "x": normal(3)})
    found = {cost.node: (cost.calls, cost.inside) for cost in profile.nodes if cost.node in ("up", "down")}
    assert found == {"up": (2, ("turns", "choice")), "down": (3, ("turns", "choice"))}


@pytest.mark.parametrize("threads", [1, 3])
def test_routines_run_in_blocks_of_rows_beside_sizes_from_data(threads):
    text = """g (float[N, 6, 6] x) => (found, best, places, sums, spectra) {
        determinants = Det(x)
        found = NonZero(determinants)
        best, places = TopK(x, two)
        sums = CumSum(x, axis)
        signals = Unsqueeze(x, three)
        spectra = DFT <inverse = 1> (signals)
    }"""
    model = parse(text, two=[2], three=[3], axis=1)
    assert re.search(r"= determinant\(x\) in parallel", onnxloom.to_text(model, stage="schedule"))
    check_native(model, *({"x": normal(rows, 6, 6)} for rows in (0, 1, 257, 3001)), threads=threads)


@pytest.mark.parametrize("inner_turns", [0, 2])
def test_an_inner_loop_whose_state_grows_starts_afresh_in_each_outer_turn(inner_turns):
    text = """g (int64 n, int64 k, float[N] x) => (y) {
        y = Loop(n, "", zero) <body = b (int64 i, bool c, total) => (d, more) {
            d = Identity(c)
            grown = Loop(k, "", x) <body = e (int64 j, bool f, s) => (h, t) {
                h = Identity(f) u = Add(s, s) t = Concat <axis = 0> (u, u)
            }>
            sum = ReduceSum <keepdims = 0> (grown) more = Add(total, sum)
        }>
    }"""
    feeds = {"n": np.array(4), "k": np.array(inner_turns), "x": np.float32([1, 2, 3])}
    session = check_native(parse(text, zero=np.float32(0)), feeds)
    assert session.run(None, feeds) == [4 * 6 * 4**inner_turns]


@pytest.mark.parametrize(
    "control",
    [
        """r = Loop(one, c, x) <body = b (int64 i, bool go, s) => (on, t) { on = Identity(go) t = Add(s, z) }>""",
        """r = If(c) <then_branch = t () => (p) { p = Add(x, z) }, else_branch = e () => (q) { q = Neg(x) }>""",
    ],
    ids=["loop", "branch"],
)
@pytest.mark.parametrize("outputs", ["size", "size, r", "size, pairs"])
def test_a_result_that_was_broadcast_has_its_size_where_nothing_reads_its_elements(control, outputs):
    text = f"""g (bool c, float[N] x, float[M] z) => ({outputs}) {{
        {control} size = Size(r) pairs = Reshape(r, by_two)
    }}"""
    model = parse(text, one=1, by_two=[-1, 2])
    feeds = {"c": np.array(True), "x": normal(1), "z": normal(6)}
    assert onnxloom.InferenceSession(model).run(["size"], feeds) == [6]
    check_native(model, feeds)
