"""A token that a query cannot see has no say in its answer, even if its key or value is NaN or infinite."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from onnxloom import InferenceSession, OrtValue
from support.decoders import PlainLoop
from support.models import assert_same, parse
from support.native import normal

pytestmark = [pytest.mark.filterwarnings("error:.*runs on NumPy"), pytest.mark.filterwarnings("ignore:invalid value")]
NUMBERS = (np.nan, np.inf, -np.inf)
WINDOW, HEAD = 5, 24


@cache
def grouped(engine, slides):
    text = f"""g (float[B, S, {4 * HEAD}] x, int32[B] last, int32 total,
        float[B, 1, C, {HEAD}] past_k, float[B, 1, C, {HEAD}] past_v) => (y, present_k, present_v) {{
        y, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads=2, kv_num_heads=1, local_window_size={WINDOW}, sliding_window_cache={int(slides)}>
            (x, "", "", past_k, past_v, last, total)
    }}"""
    return InferenceSession(parse(text), engine=engine)


def step(x, start, stop):
    return {"x": x[:, start:stop], "last": np.full(len(x), stop - 1, np.int32), "total": np.array(stop, np.int32)}


def empty_past(room, batch=1):
    return {name: np.zeros((batch, 1, room, HEAD), np.float32) for name in ("past_k", "past_v")}


def spoilt(x, token, part, number):
    x = x.copy()
    x[0, token, {"key": 2, "value": 3}[part] * HEAD + 9] = number
    return x


@pytest.mark.parametrize("slides", [False, True])
@pytest.mark.parametrize("part", ["key", "value"])
def test_a_token_spoils_only_the_window_that_holds_it(engine, slides, part):
    clean, session = normal(2, 22, 4 * HEAD), grouped(engine, slides)
    past = empty_past(WINDOW + 2 if slides else 0, batch=2)
    want = session.run(["y"], step(clean, 0, 22) | past)[0]
    is_reached = np.zeros((2, 22), bool)
    is_reached[0, 3 : 3 + WINDOW] = True
    for number in NUMBERS:
        x, stream, plain = spoilt(clean, 3, part, number), session.stream(), PlainLoop(session, past)
        whole = grouped("numpy", slides).run(["y"], step(x, 0, 22) | past)[0]
        assert not np.isfinite(whole[is_reached]).all()
        assert_same(whole[~is_reached], want[~is_reached], 1e-5, 1e-5)
        for start, stop in pairwise((0, 6, 7, 8, 9, 11, 21, 22)):
            feeds = step(x, start, stop)
            assert_same(stream.run(["y"], feeds if start else feeds | past)[0], whole[:, start:stop], 1e-5, 1e-5)
            assert_same(plain.run(feeds), whole[:, start:stop], 1e-5, 1e-5)


@pytest.mark.parametrize("slides", [False, True])
def test_tokens_that_were_taken_back_are_forgotten(engine, slides):
    clean, session = normal(2, 8, 4 * HEAD), grouped(engine, slides)
    past = empty_past(8 if slides else 0, batch=2)
    want = session.run(["y"], step(clean, 0, 8) | past)[0]
    x, stream = clean.copy(), session.stream()
    x[0, 3:] = np.nan
    stream.run(["y"], step(x, 0, 7) | past)
    # Only the first sequence goes back, so its NaNs lie beside tokens that the second still sees.
    feeds = {"x": np.stack([clean[0, 3:4], clean[1, 7:8]]), "last": np.int32([3, 7]), "total": np.array(8, np.int32)}
    assert_same(stream.run(["y"], feeds)[0], np.stack([want[0, 3:4], want[1, 7:8]]), 1e-5, 1e-5)
    stream.reset()
    assert_same(stream.run(["y"], step(clean, 0, 8) | past)[0], want, 1e-5, 1e-5)


def test_the_spare_room_of_a_bound_buffer_may_hold_anything(engine):
    x, session = normal(1, 4, 4 * HEAD), grouped(engine, slides=False)
    binding = session.io_binding()
    for name, value in step(x, 0, 4).items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("y")
    for name, value in empty_past(16).items():
        buffer = OrtValue.ortvalue_from_numpy(value + np.nan)
        binding.bind_ortvalue_input(name, buffer)
        binding.bind_ortvalue_output(name.replace("past", "present"), buffer)
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu()[0], session.run(["y"], step(x, 0, 4) | empty_past(0))[0], 1e-5, 1e-5)


def standard(settings, inputs="", declared=""):
    text = f"""g (float[B, 2, Q, 64] q, float[B, 1, K, 64] k, float[B, 1, K, 64] v {declared}) => (y) {{
        y = Attention <{settings}> (q, k, v {inputs})
    }}"""
    return parse(text, 24)


def standard_feeds(n_queries, n_keys, batch=1):
    keys, values = (normal(batch, 1, n_keys, 64, seed=seed) for seed in (1, 2))
    return {"q": normal(batch, 2, n_queries, 64), "k": keys, "v": values}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("is_causal=1", {"engine": "numpy"}),
        ("is_causal=1", {}),
        ("is_causal=1", {"matmul_precision": "high"}),
        ("is_causal=1, softmax_precision=11", {}),
    ],
)
def test_values_ahead_reach_no_query(settings, options):
    session, feeds = InferenceSession(standard(settings), **options), standard_feeds(270, 270)
    clean = session.run(None, feeds)[0]
    for number in NUMBERS:
        values, want = feeds["v"].copy(), clean.copy()
        for token, column in ((100, 3), (268, 60)):
            values[..., token, column] = want[..., token:, column] = number
        assert_same(
            session.run(None, feeds | {"v": values})[0], want, 0, 2e-3 if "matmul_precision" in options else 1e-5
        )


def test_a_shorter_sequence_sees_nothing_past_its_length(engine):
    session = InferenceSession(standard("is_causal=0", ', "", "", "", lengths', ", int64[B] lengths"), engine=engine)
    for n_queries in (1, 7):
        feeds = standard_feeds(n_queries, 40, batch=2) | {"lengths": np.array([11, 37])}
        want = session.run(None, feeds)
        for name in "kv":
            feeds[name][0, :, 11:] = feeds[name][1, :, 37:] = np.nan
        assert_same(session.run(None, feeds), want, 1e-5, 1e-5)


@pytest.mark.parametrize("is_causal", [0, 1])
def test_the_masks_alone_tell_whether_a_query_sees_no_key(engine, is_causal):
    session = InferenceSession(standard(f"is_causal={is_causal}", ", mask", ", bool[Q, K] mask"), engine=engine)
    feeds = standard_feeds(4, 4) | {"mask": np.ones((4, 4), bool)}
    feeds["mask"][1] = False
    feeds["q"][..., 1, 0] = np.nan
    # All the scores of this query are -inf, but no mask hides its keys.
    feeds["q"][..., 2, 7], feeds["k"][..., 7] = -np.inf, 1
    (y,) = session.run(None, feeds)
    assert (y[..., 1, :] == 0).all()
    assert np.isnan(y[..., 2, :]).all()


def test_a_plain_softmax_of_a_masked_row_is_nan(engine):
    model = parse("g (float[N, K] x, float[N, K] mask) => (y) { masked = Add(x, mask) y = Softmax(masked) }")
    feeds = {"x": np.float32([[1, np.nan], [1, 2], [1, np.nan]]), "mask": np.full((3, 2), -np.inf, np.float32)}
    feeds["mask"][2, 0] = 0
    assert np.isnan(InferenceSession(model, engine=engine).run(None, feeds)[0]).all()
