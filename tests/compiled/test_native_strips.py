"""Producers and consumers that run a strip at a time, and buffers that live where they would be copied."""

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.formulas import SKIPPED
from onnxloom.compiler.stages import strips, tile
from onnxloom.dims import symbols_of
from onnxloom.executable import launch
from support.models import assert_same, parse, run
from support.native import check_native, kernels_of, kernels_run, normal
from support.random_networks import random_network

ATTENTION = """g (float[N, 4, Q, 16] q, float[N, KV, K, 16] k, float[N, KV, K, 16] v) => (y) {
    y = Attention <is_causal = 1> (q, k, v)
}"""


@pytest.fixture
def tiny_strips(compilations, monkeypatch):
    monkeypatch.setattr(tile, "_LEAST_PASSED_BYTES", 1)
    monkeypatch.setattr(tile, "_LEAST_PASSED_WEIGHTS", 0)
    monkeypatch.setattr(strips, "_STRIP_BYTES", 3000)


def check_network(seed):
    """Gives whether it has a tiled group."""
    model, all_feeds = random_network(seed)
    session, threaded = (
        check_native(model, *all_feeds, rtol=1e-4, atol=1e-4),
        onnxloom.InferenceSession(model, threads=3),
    )
    for feeds in all_feeds:
        assert_same(threaded.run(None, feeds), session.run(None, feeds), 0, 0)
    return "native:tiled" in kernels_run(session, all_feeds[0])


@pytest.mark.parametrize("first_seed", [0, 4])
def test_random_networks(tiny_strips, first_seed):
    assert sum(map(check_network, range(first_seed, first_seed + 4)))


def heads(queries, keys, key_heads):
    return {"q": normal(2, 4, queries, 16), **{name: normal(2, key_heads, keys, 16, seed=ord(name)) for name in "kv"}}


@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_gives_the_same_bits_on_any_number_of_threads(key_heads):
    model = parse(ATTENTION.replace("KV", str(key_heads)), opset=23)
    session = check_native(model, *(heads(*sizes, key_heads) for sizes in [(1, 70), (50, 3), (0, 5), (25, 25)]))
    feeds = heads(313, 413, key_heads)
    assert_same(check_native(model, feeds, threads=3).run(None, feeds), session.run(None, feeds), 0, 0)
    assert "native:tiled" in kernels_run(session, feeds)


@pytest.mark.parametrize("key_heads", [8, 2])
def test_attention_never_holds_all_its_scores(monkeypatch, key_heads):
    asked, take_arena = [], launch.take_arena
    monkeypatch.setattr(launch, "take_arena", lambda size=0: asked.append(size) or take_arena(size))
    launch.idle_arenas.clear()
    model = parse(
        f"g (float[1, 8, L, 16] q, float[1, {key_heads}, L, 16] k) => (y) {{ y = Attention(q, k, k) }}", opset=23
    )
    feeds = {"q": normal(1, 8, 1000, 16), "k": normal(1, key_heads, 1000, 16)}
    onnxloom.InferenceSession(model, threads=2).run(None, feeds)
    assert 0 < max(asked) < 8 * 1000 * 1000 * 4 / 10


@pytest.mark.parametrize("engine", ["numpy", "compiled"])
def test_a_query_that_sees_no_key_weighs_every_value_by_zero(engine):
    text = "g (float[1, 1, 2, 2] q, float[1, 1, 2, 2] v, bool[2, 2] seen) => (y) { y = Attention(q, q, v, seen) }"
    values, seen = np.float32([[[[np.inf, 1], [2, 3]]]]), np.array([[False, False], [True, True]])
    (y,) = run(parse(text, opset=23), {"q": np.ones_like(values), "v": values, "seen": seen}, engine)
    assert_same(y, np.float32([[[[np.nan, 0], [np.inf, 2]]]]))


def test_an_index_out_of_range_in_a_band_is_an_error(tiny_strips):
    text = "g (int64[N, L] i) => (y) { rows = Gather(table, i) squares = Mul(rows, rows) y = MatMul(squares, w) }"
    session = check_native(parse(text, table=normal(9, 40), w=normal(40, 24)), feeds := {"i": np.ones((2, 70), int)})
    assert "native:tiled" in kernels_run(session, feeds)
    feeds["i"][1, 69] = 9
    with pytest.raises(onnxloom.RunError, match="Gather"):
        session.run(None, feeds)


def test_a_value_that_is_padded_and_read_again_is_not_copied(compilations):
    text = """g (float[N, 8, H, W] x) => (y) {
        a = Conv(x, w) b = Conv <group = 16, pads = [1, 1, 1, 1]> (a, taps) y = Add(a, b)
    }"""
    check_native(parse(text, w=normal(16, 8, 1, 1), taps=normal(16, 1, 3, 3)), {"x": normal(1, 8, 9, 11)})
    # The first convolution, the two sides of its padding, and the second with the sum.
    assert len(kernels_of(compilations[0])) == 4


@pytest.mark.parametrize(
    ("inputs", "arguments"),
    [
        ("", "q, k, k"),
        (", float[1, 2, P, 16] p", 'q, k, k, "", p, p'),
        (", int64[1] n", 'q, k, k, "", "", "", n'),
        (", bool[1, 1, 1, K] m", "q, k, k, m"),
    ],
)
def test_causal_attention_stops_at_the_diagonal(compilations, inputs, arguments):
    ports = f"float[1, 4, Q, 16] q, float[1, 2, K, 16] k{inputs}"
    model = parse(f"g ({ports}) => (y) {{ y = Attention <is_causal = 1> ({arguments}) }}", opset=24)
    others = {"p": normal(1, 2, 77, 16), "n": np.array([650]), "m": normal(1, 1, 1, 700) > 0}
    feeds = {
        "q": normal(1, 4, 600, 16),
        "k": normal(1, 2, 700, 16),
        **{n: x for n, x in others.items() if n == inputs[-1:]},
    }
    session = check_native(model, feeds)
    assert_same(onnxloom.InferenceSession(model, threads=3).run(None, feeds), session.run(None, feeds), 0, 0)
    (attention,) = (kernel for kernel in kernels_of(compilations[0]) if kernel.strips)
    assert sum(any(SKIPPED in symbols_of(size) for size in call.loops[0].sizes) for call in attention.strips.calls) >= 4
    # Nothing as large as the queries times the keys is stored.
    slots = compilations[0].body[-1].slots
    assert not [b for b in slots if {"n0", "n1"} <= set(map(str, b.shape))]


def test_causal_attention_of_one_head_with_a_past():
    text = """g (float[B, 1, Q, 4] q, float[B, 1, K, 4] k, float[B, 1, P, 4] p) => (y, keys, values) {
        y, keys, values = Attention <is_causal = 1> (q, k, k, "", p, p)
    }"""
    lengths = (1, 1, 0), (1, 200, 130), (300, 300, 9)
    all_feeds = ({"q": normal(2, 1, q, 4), "k": normal(2, 1, k, 4), "p": normal(2, 1, p, 4)} for q, k, p in lengths)
    check_native(parse(text, opset=24), *all_feeds)
