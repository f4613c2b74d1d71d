"""Attention's own products at `matmul_precision="high"`."""

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.targets.target import host_target
from onnxloom.runtime import programs
from support.models import assert_same, parse
from support.native import is_native, normal

pytestmark = pytest.mark.skipif(host_target().abilities.int16_dot_product is None, reason='"high" stays float32 here')

EXPORTED = parse("""
    g (float[N, 2, Q, 64] q, float[N, 2, K, 64] k, float[N, 2, K, 64] v, float[N, 1, 1, K] mask) => (y) {
        scale = Constant <value_float = 0.125> ()
        t = Transpose <perm = [0, 1, 3, 2]> (k)
        raw = MatMul(q, t)
        scaled = Mul(raw, scale)
        masked = Add(scaled, mask)
        p = Softmax(masked)
        y = MatMul(p, v)
    }
""")
CAUSAL = parse(
    """
    g (float[N, 4, Q, 80] q, float[N, 2, K, 80] k, float[N, 2, K, 72] v) => (y) {
        y = Attention <is_causal = 1> (q, k, v)
    }
    """,
    opset=23,
)


def sessions_of(model):
    high = onnxloom.InferenceSession(model, matmul_precision="high", threads=1)
    return high, onnxloom.InferenceSession(model, engine="numpy")


@pytest.fixture(scope="module")
def exported():
    return sessions_of(EXPORTED)


@pytest.fixture(scope="module")
def causal():
    return sessions_of(CAUSAL)


def exported_feeds(n_queries, n_keys, batch=1):
    keys, values = (normal(batch, 2, n_keys, 64, seed=seed) for seed in (1, 2))
    mask = np.zeros((batch, 1, 1, n_keys), np.float32)
    return {"q": normal(batch, 2, n_queries, 64), "k": keys, "v": values, "mask": mask}


def causal_feeds(length):
    return {"q": normal(1, 4, length, 80), "k": normal(1, 2, length, 80, seed=1), "v": normal(1, 2, length, 72, seed=2)}


def answers(sessions, feeds):
    with np.errstate(all="ignore"):
        return [session.run(None, feeds)[0] for session in sessions]


def worst_row(got, want):
    got, want = got.astype(np.float64), want.astype(np.float64)
    return (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()


@pytest.mark.parametrize(("n_queries", "n_keys"), [(192, 70), (200, 5), (193, 64), (201, 333)])
def test_many_queries_are_rounded(exported, n_queries, n_keys):
    feeds = exported_feeds(n_queries, n_keys)
    assert is_native(exported[0], feeds)
    assert 1e-5 < worst_row(*answers(exported, feeds)) < 6e-4


@pytest.mark.parametrize("n_queries", [1, 191])
def test_a_few_stay_float32(exported, n_queries):
    assert worst_row(*answers(exported, exported_feeds(n_queries, 300))) < 1e-5


def test_both_products_take_the_instruction():
    schedule = onnxloom.to_text(EXPORTED, stage="assembly", target="x86_64-linux-avx2", matmul_precision="high")
    assert sum("vpmaddwd" in kernel for kernel in schedule.split("\nkernel_")) == 2


def test_an_answer_depends_on_no_other_row_and_on_no_masked_token(exported):
    feeds = exported_feeds(200, 150, batch=2)
    feeds["mask"][0, ..., 100:] = -np.inf
    got, want = answers(exported, feeds)
    assert worst_row(got, want) < 6e-4
    alone = {name: value[:1].copy() for name, value in feeds.items()}
    alone["k"][..., 100:, :] *= 1e6
    alone["v"][..., 100:, :] *= -1e20
    assert_same(exported[0].run(None, alone)[0], got[:1], 0, 0)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_padding_changes_no_bit_of_an_encoders_answer(precision):
    text = """g (float[N, 2, T, 64] x, float[N, 1, 1, T] mask) => (y) {
        t = Transpose <perm = [0, 1, 3, 2]> (x)
        raw = MatMul(x, t)
        masked = Add(raw, mask)
        p = Softmax(masked)
        mixed = MatMul(p, x)
        y = MatMul(mixed, w)
    }"""
    session = onnxloom.InferenceSession(parse(text, w=normal(64, 64)), matmul_precision=precision)
    x = normal(1, 2, 340, 64) / 4

    def answer(length, padded):
        mask = np.where(np.arange(padded) < length, 0, -np.inf).astype(np.float32).reshape(1, 1, 1, -1)
        return session.run(None, {"x": x[:, :, :padded], "mask": mask})[0][:, :, :length]

    for length in (3, 27, 59, 191, 300):
        for padded in (length + 1, length + 38, 340):
            assert_same(answer(length, padded), answer(length, length), 0, 0)


@pytest.mark.parametrize(("of_queries", "of_values"), [(1e-18, 1e-25), (1e18, 1e36), (0, 1)])
def test_any_magnitude_keeps_its_precision(exported, of_queries, of_values):
    feeds = exported_feeds(200, 150)
    feeds["q"] *= of_queries
    feeds["k"] /= of_queries or 1
    feeds["v"] *= of_values
    feeds["v"][..., 7, :] = 0
    assert worst_row(*answers(exported, feeds)) < 6e-4


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("number", [np.inf, -np.inf, np.nan])
def test_nan_and_infinity_come_out_where_they_do_in_float32(exported, name, number):
    feeds = exported_feeds(200, 150)
    feeds[name][0, 0, 3, 5] = feeds[name][0, 1, 140, 60] = number
    got, want = answers(exported, feeds)
    is_finite = np.isfinite(want)
    assert not is_finite.all()
    assert_same(np.where(is_finite, 0, got), np.where(is_finite, 0, want), 0, 0)
    assert_same(got[is_finite], want[is_finite], 0, 1e-3)


@pytest.mark.parametrize("length", [256, 421])
def test_causal_strips_stop_at_their_last_key(causal, length):
    feeds = causal_feeds(length)
    got, want = answers(causal, feeds)
    assert 1e-5 < worst_row(got, want) < 6e-4
    assert_same(onnxloom.InferenceSession(CAUSAL, matmul_precision="high", threads=2).run(None, feeds)[0], got, 0, 0)
    feeds["k"][..., 150:, :] = np.inf
    feeds["v"][..., 150:, :] *= 1e10
    assert_same(causal[0].run(None, feeds)[0][..., :150, :], got[..., :150, :], 0, 0)


def test_it_holds_on_every_level(level):
    signature = ", ".join(f"float[1, 2, 200, 64] {name}" for name in "qkv")
    model = parse(f"g ({signature}) => (y) {{ y = Attention(q, k, v) }}", opset=23)
    feeds = {name: normal(1, 2, 200, 64, seed=seed) for seed, name in enumerate("qkv")}
    assert 1e-5 < worst_row(*answers(sessions_of(model), feeds)) < 6e-4


def test_one_query_and_many_on_sse2(monkeypatch):
    monkeypatch.setattr(programs, "host_target", lambda: host_target()._replace(level="baseline"))
    sessions = sessions_of(EXPORTED)
    assert worst_row(*answers(sessions, exported_feeds(1, 133))) < 1e-5
    assert 1e-5 < worst_row(*answers(sessions, exported_feeds(193, 133))) < 6e-4
