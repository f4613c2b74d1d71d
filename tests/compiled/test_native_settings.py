"""Axes, sizes and positions that come from data, in native code."""

from itertools import permutations

import numpy as np
import pytest

from support.draws import int64
from support.models import parse
from support.native import check_native, check_node, check_refused, normal


@pytest.mark.parametrize(("name", "keepdims"), [("Sum", 0), ("Mean", 1), ("Max", 0), ("LogSumExp", 1)])
def test_the_axes_of_a_reduction(name, keepdims):
    model = parse(
        f"g (float[A, B, C] x, int64[2] axes) => (y) {{ y = Reduce{name} <keepdims = {keepdims}> (x, axes) }}"
    )
    shapes = (3, 4, 21), (2, 0, 3)
    check_native(
        model, *({"x": normal(*s), "axes": int64(axes)} for s in shapes for axes in permutations((0, -2, 2), 2))
    )


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_the_axis_of_a_running_total(exclusive, reverse):
    node = f"CumSum <exclusive = {exclusive}, reverse = {reverse}> (x, axis)"
    model = parse(f"g (float[A, B, C] x, int64 axis) => (y) {{ y = {node} }}")
    shapes = (3, 4, 21), (2, 0, 3), (5000, 1, 2)
    check_native(model, *({"x": normal(*s), "axis": int64(axis)} for s in shapes for axis in (0, 1, -1)), threads=2)


def test_axes_that_come_and_go():
    model = parse("g (float[A, B] x, int64[2] axes) => (y, z) { y = Unsqueeze(x, axes) z = Squeeze(y, axes) }")
    check_native(model, *({"x": normal(2, 3), "axes": int64(axes)} for axes in permutations((0, 1, -2, -1), 2)))


def test_the_sizes_of_parts():
    model = parse("g (float[N, 5] x, int64[3] sizes) => (a, b, c) { a, b, c = Split <axis = 1> (x, sizes) }")
    check_native(model, *({"x": normal(2, 5), "sizes": int64(sizes)} for sizes in ([1, 2, 2], [0, 5, 0])))


def test_the_axes_and_steps_of_a_slice():
    model = parse(
        "g (float[A, B, C] x, int64[2] s, int64[2] e, int64[2] a, int64[2] t) => (y) { y = Slice(x, s, e, a, t) }"
    )
    rng, bounds = np.random.default_rng(0), [-(2**63), -9, -3, -1, 0, 1, 2, 5, 2**63 - 1]

    def drawn():
        steps = rng.choice([-(2**63), -2, -1, 1, 1, 3, 2**63 - 1], 2)
        return {
            "s": rng.choice(bounds, 2),
            "e": rng.choice(bounds, 2),
            "a": rng.permutation([0, -2, 2])[:2],
            "t": steps,
        }

    check_native(model, *({"x": normal(3, 4, 11), **drawn()} for _ in range(60)))


@pytest.mark.parametrize("upper", [0, 1])
def test_the_diagonal_of_a_triangle(upper):
    check_node("Trilu", normal(2, 4, 5), int64(-1), upper=upper, open_sizes=True)


@pytest.mark.parametrize(("batch_axis", "time_axis"), [(0, 1), (1, 0)])
def test_reversed_sequences(batch_axis, time_axis):
    check_node("ReverseSequence", normal(4, 4, 3), int64([1, 4, 2, 3]), batch_axis=batch_axis, time_axis=time_axis)


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [4, -7]), ("linear", None)])
def test_a_write_into_a_cache(mode, starts):
    inputs = normal(2, 3, 5, 9), normal(2, 3, 2, 9), starts and int64(starts)
    check_node("TensorScatter", *inputs, mode=mode, opset=24, open_sizes=True, peer=mode == "linear")


REFUSED = {
    "a reduced axis": ("ReduceSum", normal(2, 3), int64([2])),
    "a running axis": ("CumSum", normal(2, 3), int64(-3)),
    "a wide axis to squeeze": ("Squeeze", normal(1, 3), int64([1])),
    "a repeated new axis": ("Unsqueeze", normal(2), int64([0, -3])),
    "a step of 0": ("Slice", normal(4), int64([0]), int64([4]), int64([0]), int64([0])),
    "a long sequence": ("ReverseSequence", normal(3, 2), int64([1, 4])),
    "a write past the end": ("TensorScatter", normal(1, 4, 2), normal(1, 2, 2), int64([3])),
    "a write before the start": ("TensorScatter", normal(1, 4, 2), normal(1, 2, 2), int64([-2])),
    "an index among no elements": ("Gather", normal(2, 0), int64([2])),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_setting_out_of_range_is_refused(case):
    check_refused(*REFUSED[case], opset=24)


@pytest.mark.parametrize("sizes", [[2, 2], [-1, 4]])
def test_parts_that_do_not_add_up_are_refused(sizes):
    check_refused("Split", normal(3), int64(sizes), n_outputs=2)


def test_lists_whose_own_length_is_open():
    model = parse("""g (float[4, 6] x, int64[K] k, int64[S] sizes, int64[R] repeats) => (top, a, b, tiled) {
        top, places = TopK(x, k) a, b = Split(x, sizes) tiled = Tile(x, repeats) }""")
    check_native(model, {"x": normal(4, 6), "k": int64([2]), "sizes": int64([1, 3]), "repeats": int64([2, 1])})


BODIES = [
    "y = Det(x)",
    "y = CumSum(x, one)",
    "signal = Unsqueeze(x, last) y = DFT(signal)",
    "y, places = TopK(x, many)",
    "distinct = Unique(x) y = ReduceSum(distinct)",
    "sharp = Mul(x, huge) y = Multinomial <sample_size = 3> (sharp)",
]


@pytest.mark.parametrize("body", BODIES)
def test_a_routine_in_each_turn_of_a_scan(body):
    size = 130 if "TopK" in body else 5
    scan = f"Scan(all) <num_scan_inputs = 1, body = b (x) => (y) {{ {body} }}>"
    text = f"g (float[T, {size}, {size}] all) => (z) {{ z = {scan} }}"
    check_native(parse(text, one=1, last=[-1], many=[129], huge=np.float32(1e9)), {"all": normal(3, size, size)})
