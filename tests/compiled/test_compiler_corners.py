"""Graphs at the edges of what the compiler assumes."""

import numpy as np
import onnx
import pytest

import onnxloom
from onnxloom.compiler.formulas import FLOAT32, Buffer
from onnxloom.compiler.stages.slots import assign_slots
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


def test_a_loop_over_a_fed_sequence_is_compiled_once(compilations):
    model = parse(
        """g (seq(float[N]) items, int64 n) => (y) {
            y = Loop(n, "", items) <body = b (int64 i, bool go, old) => (on, new) {
                on = Identity(go)
                item = SequenceAt(old, i)
                new = SequenceInsert(old, item)
            }>
        }"""
    )
    feeds = {"items": [normal(3)], "n": np.array(2)}
    assert_same(run(model, feeds, "compiled"), run(model, feeds))
    assert len(compilations) <= 2


def test_a_loop_waits_for_the_start_of_a_state_that_it_never_reads():
    model = parse(
        """g (float[N] x) => (y, last) {
            negated = Neg(x)
            late = local.Mine(negated)
            doubled, last = Loop(three, "", x, late) <body = b (int64 i, bool go, a, unread) => (on, twice, minus) {
                on = Identity(go)
                twice = Add(a, a)
                minus = Neg(a)
            }>
            y = local.Mine(doubled)
        }""",
        three=3,
    )
    session = onnxloom.InferenceSession(model, operators={("local", "Mine"): lambda x: x + 1})
    feeds = {"x": normal(4)}
    assert_same(session.run(None, feeds), [8 * feeds["x"] + 1, -4 * feeds["x"]])
    assert "native:loop" in kernels_run(session, feeds)


def test_sizes_too_complex_to_follow_run_on_numpy_with_no_warning():
    model = parse(
        """g (float[N, 1, D, H, W] x) => (y) { y = Conv <auto_pad = "SAME_LOWER", strides = [2, 3, 2]> (x, w) }""",
        w=normal(3, 1, 2, 3, 2),
    )
    feeds = {"x": normal(2, 1, 4, 5, 6)}
    assert_same(run(model, feeds, "compiled"), run(model, feeds), 1e-5, 1e-5)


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


def test_buffers_that_are_alive_together_share_no_slot():
    rng = np.random.default_rng(0)
    for n_calls in (1, 2, 7, 16, 37):
        spans = {Buffer(FLOAT32, (int(rng.integers(1, 9)),)): sorted(rng.integers(n_calls, size=2)) for _ in range(40)}
        used = [[buffer for buffer, span in spans.items() if call in span] for call in range(n_calls)]
        slot_of, sizes = assign_slots(used, [], ())
        assert all(buffer.nbytes in sizes[slot_of[buffer]] for buffer in spans)
        for call in range(n_calls):
            alive = [slot_of[buffer] for buffer, (first, last) in spans.items() if first <= call <= last]
            assert len(alive) == len(set(alive))


def test_small_buffers_that_live_long_keep_no_large_slot():
    """As in a step of training, where each layer has large scratch memory and leaves a small gradient."""
    scratch, gradients = ([Buffer(FLOAT32, (size,)) for _ in range(300)] for size in (1000, 1))
    used = [[buffer] for pair in zip(scratch, gradients, strict=True) for buffer in pair]
    _, sizes = assign_slots([*used, gradients], [], ())
    assert sum(map(max, sizes)) <= 4 * (1000 + 300)


def test_a_selection_that_comes_out_empty_keeps_its_native_code():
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
    check_native(model, *({"X": np.array(x, np.float32)} for x in ([2, 3, 0], [0, 0, 0], [2, 0, 0], [])))


def test_an_index_is_checked_even_if_a_slice_drops_its_element(engine):
    model = parse(
        "g (float[5] x, int64[3] i) => (y) { picked = Gather(x, i) y = Slice(picked, zero, two) }", zero=[0], two=[2]
    )
    with pytest.raises(onnxloom.RunError, match="out of bounds"):
        run(model, {"x": normal(5), "i": np.array([0, 1, 7])}, engine)


@pytest.mark.parametrize("rows", ["N", "20000000"])
def test_a_long_float32_sum_counts_past_its_last_exact_integer(rows):
    model = parse(f"g (float[{rows}, 2] x) => (y) {{ t = Transpose(x) y = MatMul(t, x) }}")
    assert run(model, {"x": np.ones((20_000_000, 2), np.float32)}, "compiled")[0].tolist() == [[2e7, 2e7]] * 2


@pytest.mark.parametrize("columns", [1, 40])
@pytest.mark.parametrize("text", ["y = MatMul(ones, x)", "y = ReduceSum(x, zero)"])
def test_a_long_float32_sum_does_not_drift_on_any_number_of_threads(text, columns):
    model = parse(f"g (float[1, N] ones, float[N, {columns}] x) => (y) {{ {text} }}", zero=[0])
    terms = 3_000_000 // columns
    feeds = {"ones": np.ones((1, terms), np.float32), "x": np.full((terms, columns), 0.1, np.float32)}
    one, several = (onnxloom.InferenceSession(model, threads=threads).run(None, feeds)[0] for threads in (1, 3))
    np.testing.assert_allclose(one, terms / 10, rtol=5e-6)
    np.testing.assert_array_equal(one, several)


@pytest.mark.parametrize("size", [4, 70, 10**12])
@pytest.mark.parametrize("channels", ["C", 3, 80])
def test_lrn_with_a_window_of_any_width(size, channels):
    model = parse(f"g (float[N, {channels}, H] x) => (y) {{ y = LRN <size = {size}, alpha = {size}.0> (x) }}")
    check_native(model, {"x": normal(2, 80 if channels == "C" else channels, 5)})


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose <perm = [0, 1, 3, 2]> (k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, k)",
        "y = Attention(q, k, k)",
        "y = Attention <is_causal = 1> (q, k, k)",
        "y = Attention(q, k, k, m)",
    ],
)
def test_attention_over_no_keys_gives_zeros(nodes):
    model = parse(f"g (float[B, 2, S, 4] q, float[B, 2, L, 4] k, bool[S, L] m) => (y) {{ {nodes} }}", opset=23)
    feeds = {"q": normal(1, 2, 3, 4), "k": normal(1, 2, 0, 4), "m": np.ones((3, 0), bool)}
    assert onnxloom.InferenceSession(model).run(None, feeds)[0].tolist() == np.zeros((1, 2, 3, 4)).tolist()
    assert not onnxloom.InferenceSession(model, engine="numpy").run(None, feeds)[0].any()


def test_a_softmax_of_nothing_but_minus_infinity_is_nan():
    model = parse("g (float[B, N, M] x) => (p, y) { p = Softmax(x) y = MatMul(p, w) }", w=normal(3, 2))
    check_native(model, {"x": np.float32([[[-np.inf] * 3, [0, -np.inf, 1], [np.nan] * 3, [np.inf, 0, 0]]])})
