"""Graphs at the edges of what the compiler assumes."""

import math
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxloom
from onnxloom.compiler import slots as arena
from onnxloom.compiler.formulas import Stage
from onnxloom.runtime.compiler import CompiledGraph
from support.models import assert_same, parse, run
from support.native import check_native, kernels_run, normal

pytestmark = pytest.mark.filterwarnings("error:The compiler failed")


def test_an_index_that_comes_from_a_size_stays_inside_a_slice():
    model = parse(
        """g (float[N, 6] x, float[M] z) => (y) {
            pair = Slice(x, zero, two, one)
            length = Shape(z)
            index = Sub(length, two)
            picked = Gather <axis = 1> (pair, index)
            y = Neg(picked)
        }""",
        zero=[0],
        one=[1],
        two=[2],
    )
    x = normal(4, 6)
    session = check_native(model, {"x": x, "z": normal(3)}, {"x": x, "z": normal(1)})
    with pytest.raises(onnxloom.RunError, match="out of bounds"):
        session.run(None, {"x": x, "z": normal(4)})


@pytest.mark.parametrize("pick", ["Gather(x, last)", "Slice(x, last, length)", "Slice(x, zero, one)"])
def test_the_first_or_last_row_is_taken_natively_and_broadcasts(pick):
    text = f"length = Shape <end = 1> (x) last = Sub(length, one) row = {pick} y = Sub(x, row)"
    model = parse(f"g (float[N, 3] x) => (y) {{ {text} }}", zero=[0], one=[1])
    check_native(model, {"x": normal(5, 3)}, {"x": normal(1, 3)}, {"x": normal(30_000, 3)})


@pytest.mark.parametrize("operator", ["Gather", "GatherElements"])
def test_an_index_into_an_axis_of_one_is_checked(operator):
    model = parse(f"g (float[1, 2] x, int64[1, 2] i) => (y) {{ y = {operator}(x, i) }}")
    with pytest.raises(onnxloom.RunError, match="out of bounds"):
        run(model, {"x": normal(1, 2), "i": np.array([[0, 5]])}, "compiled")


def test_a_view_of_a_feed_is_copied_beside_a_zipmap():
    model = parse(
        "g (float[N, 2] x) => (y, z) { y = Transpose(x) z = ai.onnx.ml.ZipMap <classlabels_int64s = [1, 2]> (x) }"
    )
    session, x = onnxloom.InferenceSession(model), normal(4, 2)
    assert not any(np.shares_memory(session.run(None, {"x": x})[0], x) for _ in range(2))


def test_a_loop_over_a_fed_sequence_is_compiled_once(monkeypatch):
    model = parse(
        """g (seq(float[N]) items, int64 n) => (y) {
            y = Loop(n, "", items) <body = b (int64 i, bool go, old) => (on, new) {
                on = Identity(go)
                item = SequenceAt(old, i)
                new = SequenceInsert(old, item)
            }>
        }"""
    )
    monkeypatch.setattr(CompiledGraph, "_nested", None)
    feeds = {"items": [normal(3)], "n": np.array(2)}
    assert_same(run(model, feeds, "compiled"), run(model, feeds))


def test_a_loop_waits_for_the_start_of_a_state_that_it_never_reads():
    model = parse(
        """g (float[N] x) => (y, last) {
            negated = Neg(x)
            late = Atan(negated)
            doubled, last = Loop(three, "", x, late) <body = b (int64 i, bool go, a, unread) => (on, twice, minus) {
                on = Identity(go)
                twice = Add(a, a)
                minus = Neg(a)
            }>
            y = Atan(doubled)
        }""",
        three=3,
    )
    session, feeds = onnxloom.InferenceSession(model), {"x": normal(4)}
    assert_same(session.run(None, feeds), run(model, feeds))
    assert "native:loop" in kernels_run(session, feeds)


def test_sizes_too_complex_to_follow_run_on_numpy_with_no_warning():
    model = parse(
        """g (float[N, 1, D, H, W] x) => (y) { y = Conv <auto_pad = "SAME_LOWER", strides = [2, 3, 2]> (x, w) }""",
        w=normal(3, 1, 2, 3, 2),
    )
    feeds = {"x": normal(2, 1, 4, 5, 6)}
    assert_same(run(model, feeds, "compiled"), run(model, feeds), 1e-5, 1e-5)


def test_a_thread_that_loses_the_race_to_compile_keeps_the_weights_that_shortcuts_point_to():
    session = onnxloom.InferenceSession(parse("g (float[N, 8] x) => (y) { y = MatMul(x, w) }", w=normal(8, 40)))
    session.run(None, {"x": normal(5, 8)})
    program = session._main
    winner = program._compiled
    # From Python 3.12 on, a cached property has no lock, so a late thread runs its function too.
    assert type(program)._compiled.func(program) is winner


@pytest.mark.parametrize(("wide", "narrow"), [(np.float32, np.uint8), (np.int32, np.int16), (np.int64, np.int32)])
def test_the_last_narrowed_element_of_a_row_leaves_its_neighbour_alone(wide, narrow):
    # The rows are one longer than whole vectors, and the second piece of each ends where the next row starts.
    to, source = (onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in (narrow, wide))
    model = parse(
        f"""g (float[N, 17] x, float[N, 17] z) => (y) {{
            wide_x = Cast <to = {source}> (x)
            wide_z = Cast <to = {source}> (z)
            left = Cast <to = {to}> (wide_x)
            right = Cast <to = {to}> (wide_z)
            y = Concat <axis = 1> (left, right)
        }}"""
    )
    x = np.arange(1, 52, dtype=np.float32).reshape(3, 17)
    check_native(model, {"x": x, "z": x + 60})


def test_choosing_a_slot_does_not_look_at_every_free_one(monkeypatch):
    kept, passing = ([Stage(np.dtype(np.float32), (4,)) for _ in range(300)] for _ in range(2))
    looks = []
    monkeypatch.setattr(arena, "math", SimpleNamespace(log=lambda ratio: looks.append(ratio) or math.log(ratio)))
    slot_of, sizes = arena.assign_slots([kept, *([stage] for stage in passing)], [], ())
    assert len(sizes) == len({slot_of[stage] for stage in kept}) == 300
    assert len(looks) <= 300


def test_a_selection_that_comes_out_empty_costs_only_its_own_nodes_their_native_code():
    model = parse(
        """g (float[N] X) => (float[N] Y) {
            large = Greater(X, limit)
            picked = Compress(X, large)
            grown = Exp(picked)
            total = ReduceSum(grown)
            shifted = Add(X, total)
            Y = Tanh(shifted)
        }""",
        limit=np.float32(1),
    )
    session = onnxloom.InferenceSession(model)
    for x in ([2, 3, 0], [2, 3, 0], [0, 0, 0], [0, 0, 0], [2, 0, 0]):
        feeds = {"X": np.array(x, np.float32)}
        assert_same(session.run(None, feeds), run(model, feeds))
    kernels = set(kernels_run(session, {"X": np.zeros(3, np.float32)}))
    assert "numpy:exp" in kernels and "numpy:tanh" not in kernels
