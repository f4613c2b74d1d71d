"""Guards come before all that relies on them, and a guess chooses speed, never validity."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import onnxloom
from support.models import assert_same, parse, run
from support.native import check_native, normal

SLICE_AND_ADD = "p = Slice(x, a, e) s = Add(y, p)"
SLICE_INPUTS = "float[N] y, float[M] x, int64[1] a, int64[1] e"


def slice_feeds(length, start, end):
    return {"y": normal(length), "x": np.float32([1, 2, 3, 4, 5]), "a": np.int64([start]), "e": np.int64([end])}


def at_end_of_memory(x):
    """A copy that ends at a page which may not be read."""
    raw = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(raw.ctypes.data + mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE), 0
    )
    copy = raw[mmap.PAGESIZE - x.nbytes : mmap.PAGESIZE].view(x.dtype)
    copy[...] = x
    return copy


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_a_fed_slice_of_one_broadcasts_and_stays_in_bounds():
    feeds = slice_feeds(17, 4, 5)
    feeds["x"] = at_end_of_memory(feeds["x"])
    session = check_native(parse(f"g ({SLICE_INPUTS}) => (s) {{ {SLICE_AND_ADD} }}"), slice_feeds(3, 1, 4), feeds)
    with pytest.raises(onnxloom.OnnxLoomError, match="Add"):
        session.run(None, slice_feeds(17, 3, 5))


@pytest.mark.parametrize("between", ["Neg(s)", "my.Own(s)"])
def test_asking_for_one_output_keeps_the_guards(between):
    model = parse(f"g ({SLICE_INPUTS}) => (r, p) {{ {SLICE_AND_ADD} r = {between} }}")
    model.opset_import.add(domain="my", version=1)
    operators = {("my", "Own"): np.negative} if "my" in between else {}
    feeds = slice_feeds(4, 1, 2)
    assert_same(onnxloom.InferenceSession(model, operators=operators).run(["r"], feeds), [-(feeds["y"] + 2)])


def test_a_size_from_data_reaches_the_region_after_a_kernel_of_the_user():
    text = """g (float[N] x) => (y) {
        large = Greater(x, zero) picked = Compress(x, large) shifted = my.Own(x)
        total = ReduceSum(shifted) other = my.Own(total) y = Add(picked, other)
    }"""
    model = parse(text, zero=np.float32(0))
    model.opset_import.add(domain="my", version=1)
    session = onnxloom.InferenceSession(model, operators={("my", "Own"): np.negative})
    for x in (normal(9), normal(0), normal(40)):
        assert_same(session.run(None, {"x": x}), [x[x > 0] + x.sum()], 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("node", "good", "bad"), [("Reshape(x, s)", [5], [3]), ("Reshape(x, s)", [-1], [-2]), ("Split(x, s)", [5], [4])]
)
def test_fed_settings_are_checked_even_if_the_shape_follows_without_them(node, good, bad):
    model = parse(f"g (float[N] x, int64[1] s) => (y) {{ y = {node} }}")
    session = check_native(model, {"x": normal(5), "s": np.int64(good)})
    with pytest.raises(onnxloom.OnnxLoomError):
        session.run(None, {"x": normal(5), "s": np.int64(bad)})


def test_a_window_at_the_end_takes_any_length():
    text = "g (float[N] x) => (y) { n = Shape(x) start = Sub(n, window) last = Slice(x, start, n) y = Relu(last) }"
    check_native(parse(text, window=[256]), *({"x": normal(size)} for size in (100, 256, 1000, 0, 200, 1)))


def test_the_general_program_does_not_keep_the_feeds_that_have_a_quicker_one(monkeypatch):
    from onnxloom.runtime.compiled import CompiledGraph

    session, served = onnxloom.InferenceSession(parse(f"g ({SLICE_INPUTS}) => (s) {{ {SLICE_AND_ADD} }}")), []
    original = CompiledGraph.run
    monkeypatch.setattr(CompiledGraph, "run", lambda *given: served.append(original(*given)) or served[-1])
    for feeds in (slice_feeds(4, 1, 2), slice_feeds(3, 1, 4)):
        session.run(None, feeds)
    assert [own.is_general for own, _ in served] == [True, False]


def test_invalid_feeds_get_their_error_without_a_general_program(compilations):
    session = onnxloom.InferenceSession(
        parse("g (float[N, K] a, float[L, M] b) => (y) { c = Concat <axis = 1> (a, a) y = MatMul(c, b) }")
    )
    with pytest.raises(onnxloom.OnnxLoomError, match="MatMul"):
        session.run(None, {"a": normal(2, 3), "b": normal(5, 2)})
    assert len(compilations) == 1


def test_an_output_is_given_when_only_another_fails():
    model = parse("g (float[N] x, int64[K] i) => (y, z) { y = Neg(x) z = Gather(x, i) }")
    feeds = {"x": normal(0), "i": np.array([3])}
    assert_same(onnxloom.InferenceSession(model).run(["y"], feeds), [normal(0)])


def test_a_mean_over_all_pairs_is_computed_in_parts(compilations):
    text = "g (float[N, 1] x) => (y) { t = Transpose(x) d = Sub(x, t) e = Abs(d) y = ReduceMean <keepdims = 0> (e) }"
    model, feeds = parse(text), {"x": normal(700, 1)}
    assert_same(run(model, feeds, "compiled"), run(model, feeds), 1e-6)
    lines = onnxloom.to_text(model, stage="loops").splitlines()
    assert [line.split("over")[1] for line in lines if "sum over" in line] == [" k0 < n0:"] * 2
