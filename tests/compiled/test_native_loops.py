"""Scan and Loop with no Python in a step."""

import re

import numpy as np
import pytest

import onnxloom
from support.models import assert_same, parse, run
from support.native import check_native, kernels_run, normal


@pytest.mark.parametrize("distance", ["ReduceSumSquare", "ReduceL1", "ReduceMax"])
def test_independent_iterations_become_whole_array_work(distance):
    model = parse(
        f"""g (float[N, 5] X) => (float[N, 3] near, int64[N, 3] which) {{
            same, table = Scan <num_scan_inputs = 1,
                    body = b (float[N, 5] all, float[5] point) => (float[N, 5] kept, float[N] d) {{
                kept = Identity(all)
                gap = Sub(all, point)
                d = {distance} <keepdims = 0> (gap, one)
            }}> (X, points)
            rows = Transpose(table)
            near, which = TopK <largest = 0> (rows, three)
        }}""",
        points=normal(301, 5, seed=1),
        one=[1],
        three=[3],
    )
    session = check_native(model, {"X": normal(1, 5)}, feeds := {"X": normal(500, 5)})
    assert "native:loop" not in kernels_run(session, feeds)


@pytest.mark.parametrize(
    "settings", ["", ", scan_input_directions = [1, 0], scan_output_directions = [1], scan_output_axes = [-1]"]
)
def test_a_recurrence_whose_states_swap(settings):
    model = parse(
        f"""g (float[T, 3] X, float[4, T] Z) => (float[4] p, float[4] q, float[] all) {{
            p, q, all = Scan <num_scan_inputs = 2, scan_input_axes = [0, 1]{settings},
                    body = b (float[4] h, float[4] g, float[3] x, float[4] z)
                        => (float[4] h2, float[4] g2, float[4] y) {{
                h2 = Identity(g)
                fresh = MatMul(x, W)
                total = Sum(fresh, h, z)
                g2 = Tanh(total)
                y = Sub(h, g)
            }}> (first, second, X, Z)
        }}""",
        W=normal(3, 4),
        first=normal(4),
        second=normal(4, seed=1),
    )
    session = check_native(model, *({"X": normal(t, 3), "Z": normal(4, t)} for t in (1, 2, 300)))
    empty = {"X": normal(0, 3), "Z": normal(4, 0)}
    assert_same(session.run(None, empty), run(model, empty))


COLLATZ = """g (int64 most, int64 start) => (int64 last{outputs}) {{
    last{names} = Loop <body = b (int64 turn, bool going, int64 n) => (bool more, int64 next{stacked}) {{
        rest = Mod(n, two)
        odd = Equal(rest, one)
        next = If <then_branch = t () => (int64 up) {{ thrice = Mul(n, three)\n up = Add(thrice, one) }},
                   else_branch = e () => (int64 down) {{ down = Div(n, two) }}> (odd)
        more = Greater(next, one)
        seen = Add(n, turn)
    }}> (most, {condition}, start)
}}"""


def collatz(condition, stacks):
    extras = {"outputs": ", int64[T] path", "names": ", path", "stacked": ", int64 seen"}
    text = COLLATZ.format(condition=condition, **(extras if stacks else dict.fromkeys(extras, "")))
    return parse(text, one=1, two=2, three=3, yes=True)


@pytest.mark.parametrize("condition", ["yes", '""'])
@pytest.mark.parametrize("stacks", [False, True])
def test_a_loop_with_a_count_and_a_condition_known_only_at_run_time(condition, stacks):
    model = collatz(condition, stacks)
    session = onnxloom.InferenceSession(model)
    for most, start in [(0, 27), (-1, 27), (1, 27), (5, 6), (500, 27)]:
        feeds = {"most": np.array(most), "start": np.array(start)}
        assert_same(session.run(None, feeds), run(model, feeds))
    kernels = kernels_run(session, feeds)
    assert "native:loop" in kernels and not any("loop" in kernel for kernel in kernels if "native" not in kernel)


def test_a_loop_goes_on_after_python_has_had_a_turn():
    model = parse(
        """g (int64 count) => (int64 total) {
            total = Loop <body = b (int64 turn, bool c, int64 sum) => (bool d, int64 next) {
                d = Identity(c)
                next = Add(sum, turn)
            }> (count, "", zero)
        }""",
        zero=0,
    )
    count = 10_000_000
    assert onnxloom.InferenceSession(model).run(None, {"count": np.array(count)})[0] == count * (count - 1) // 2


def test_nested_loops_that_read_outer_values():
    model = parse(
        """g (float[A, B, 3] X) => (float[3] last, float[A, B, 3] Y) {
            last, Y = Scan <num_scan_inputs = 1,
                    body = outer (float[3] s, float[B, 3] rows) => (float[3] t, float[B, 3] ys) {
                scale = Sigmoid(s)
                t, ys = Scan <num_scan_inputs = 1, body = inner (float[3] u, float[3] x) => (float[3] v, float[3] y) {
                    steady = Mul(scale, start)
                    damped = Mul(u, steady)
                    v = Add(damped, x)
                    y = Softmax(v)
                }> (s, rows)
            }> (start, X)
        }""",
        start=normal(3),
    )
    check_native(model, {"X": normal(1, 1, 3)}, {"X": normal(6, 5, 3)})


def test_a_state_may_grow():
    model = parse(
        """g (int64 count, float[1] X) => (float[N] Y) {
            Y = Loop <body = b (int64 turn, bool c, float[K] s) => (bool d, float[L] r) {
                d = Identity(c)
                grown = Concat <axis = 0> (s, X)
                r = Tanh(grown)
            }> (count, "", X)
        }"""
    )
    check_native(model, *({"count": np.array(count), "X": normal(1)} for count in (20, 0, 1)))


@pytest.mark.parametrize(
    ("turn", "n_copies"),
    [
        ("a2 = Add(a, x)  b2 = Mul(b, a2)", 0),
        ("a2 = Add(a, x)  m = Neg(a2)  b2 = Mul(m, a)", 1),
        ("a2 = MatMul(a, b)  b2 = Add(b, x)", 1),
        ("t = Transpose(a)  a2 = Add(t, x)  b2 = Add(b, x)", 1),
        ('a2 = ScatterND<reduction="add">(a, rows, x)  b2 = Add(b, a2)', 0),
        ('a2 = ScatterND<reduction="add">(a, rows, a)  b2 = Add(b, x)', 1),
        ("a2 = CumSum(a, zero)  b2 = CumSum(x, zero)", 1),
    ],
)
def test_a_next_state_takes_the_memory_of_the_last_where_that_is_dead(turn, n_copies):
    text = f"""g (float[9,9] first, float[T,9,9] steps) => (float[9,9] last_a, float[9,9] last_b) {{
        last_a, last_b = Scan<num_scan_inputs=1, body=turn (a, b, x) => (a2, b2) {{ {turn} }}>(first, first, steps)
    }}"""
    model = parse(text, rows=np.arange(9)[::-1, None] // 2, zero=np.array(0))
    check_native(model, *({"first": normal(9, 9) / 3, "steps": normal(count, 9, 9) / 3} for count in (0, 1, 3)))
    copies = re.findall(
        r"last_.\[i\d, i\d\] = t\d+\[i\d, i\d\]$", onnxloom.to_text(model, stage="donate"), re.MULTILINE
    )
    assert len(copies) == n_copies
