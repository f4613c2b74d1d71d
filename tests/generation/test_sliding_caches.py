"""A stream keeps a sliding cache in place, and shows it as the operator would have it."""

import copy
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from onnxloom import FeedError, InferenceSession
from support.decoders import PlainLoop
from support.models import assert_same, parse
from support.native import normal

pytestmark = pytest.mark.filterwarnings("error:.*runs on NumPy")
WINDOW, LONGEST = 5, 200
X, BIAS = normal(2, LONGEST, 32), normal(2, 1, LONGEST, LONGEST)


@cache
def session_of(engine, reads_present=False):
    text = f"""g (float[B, S, 32] x, int32[B] last, int32 total, float[B, 1, S, T] bias,
        float[B, 1, C, 8] past_k, float[B, 1, C, 8] past_v) => (y, present_k, present_v) {{
        a, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads=2, kv_num_heads=1, local_window_size={WINDOW}, sliding_window_cache=1>
            (x, "", "", past_k, past_v, last, total, "", "", "", bias)
        {"s = ReduceSum(present_k) y = Add(a, s)" if reads_present else "y = Identity(a)"}
    }}"""
    return InferenceSession(parse(text), engine=engine)


def feeds(start, stop, lag=0):
    """The second sequence is `lag` tokens shorter."""
    last = np.int32([stop - 1, stop - 1 - lag])
    return {
        "x": X[:, start:stop],
        "last": last,
        "total": np.array(stop, np.int32),
        "bias": BIAS[..., start:stop, :stop],
    }


def started(engine, capacity, reads_present=False):
    """A stream and its oracle, after 20 tokens in a cache of this capacity that was fed."""
    past = dict.fromkeys(("past_k", "past_v"), np.zeros((2, 1, capacity, 8), np.float32))
    plain = PlainLoop(session_of("numpy", reads_present), past)
    plain.run(feeds(0, 19, 7))
    stream, first = session_of(engine, reads_present).stream(), feeds(19, 20, 7)
    assert_same(stream.run(None, first | plain.past), [plain.run(first)], 1e-4, 1e-4)
    return stream, plain


@pytest.mark.parametrize(
    ("capacity", "stops"),
    [
        (9, (100, 101, 102, 172, 173, 178)),
        pytest.param(WINDOW, (*range(100, 176), 178), marks=pytest.mark.thorough),
        pytest.param(9, (*range(100, 176), 178), marks=pytest.mark.thorough),
    ],
)
def test_sequences_of_two_lengths_slide_past_the_spare_room(capacity, stops, engine):
    stream, plain = started(engine, capacity)
    for start, stop in pairwise((20, *stops)):
        assert_same(stream.run(None, feeds(start, stop, 7)), [plain.run(feeds(start, stop, 7))], 1e-4, 1e-4)
    assert_same(stream.state, plain.past, 1e-4, 1e-4)


def test_the_past_and_the_present_can_be_asked_for():
    stream, plain = started("numpy", 9)
    before = plain.past["past_v"]
    plain.run(feeds(20, 23, 7))
    assert_same(stream.run(["past_v", "present_k"], feeds(20, 23, 7)), [before, plain.past["past_k"]], 1e-4, 1e-4)


def test_a_present_that_the_model_reads_is_fed_back_whole():
    stream, plain = started("numpy", WINDOW, reads_present=True)
    assert_same(stream.run(None, feeds(20, 21, 7)), [plain.run(feeds(20, 21, 7))], 1e-4, 1e-4)


def test_a_stream_goes_back_only_as_far_as_it_holds():
    stream, plain = started("numpy", WINDOW)
    stream.run(None, feeds(20, 26, 7))
    assert_same(stream.run(None, feeds(20, 21, 7)), [plain.run(feeds(20, 21, 7))], 1e-4, 1e-4)
    with pytest.raises(FeedError, match="count 15 earlier tokens, and after 21 a sliding cache cannot go back"):
        stream.run(None, feeds(15, 16, 7))
    with pytest.raises(FeedError, match="count 30 earlier tokens, and the stream has had 21"):
        stream.run(None, feeds(30, 31, 7))
    with pytest.raises(FeedError, match="has room for 2 tokens, and its window is 5"):
        stream.run(None, feeds(0, 1) | {name: x[:, :, :2] for name, x in plain.past.items()})
    assert_same(stream.state, plain.past, 1e-4, 1e-4)


def test_a_copy_goes_back_as_its_original_does():
    stream, plain = started("numpy", WINDOW)
    stream.run(None, feeds(20, 26, 7))
    twin, state = copy.copy(stream), stream.state
    with pytest.raises(FeedError, match="after 26 a sliding cache cannot go back"):
        twin.run(None, feeds(15, 16, 7))
    other = feeds(20, 21, 7) | {"x": X[:, :1]}
    assert_same(twin.run(None, other), [plain.run(other)], 1e-4, 1e-4)
    assert_same(stream.state, state, 0, 0)
