"""A merged decoder's If picks a branch for the prompt, or one that extends the past."""

import copy

import numpy as np
import pytest

from onnxloom import FeedError, InferenceSession
from support.models import assert_same, parse
from support.native import normal

pytestmark = pytest.mark.filterwarnings("error:.*runs on NumPy")
# As in optimum's models with an encoder, the branch with a past gives a placeholder for the encoder's part.
MODEL = """g (float[B, S, 4] x, float[B, E, 4] encoded, float[B, P, 4] past_own, float[B, F, 4] past_encoder,
    bool[1] use_cache_branch) => (float[B, 1, 4] y, float[B, T, 4] present_own, float[B, F, 4] present_encoder) {
    y, present_own, present_encoder = If(use_cache_branch) <
        then_branch = with_past () => (y, present_own, present_encoder) {
            new = MatMul(x, w) present_own = Concat<axis=1>(past_own, new) present_encoder = Identity(nothing)
            a = ReduceSum(present_own, one) b = ReduceSum(past_encoder, one) y = Add(a, b)
        },
        else_branch = no_past () => (y, present_own, present_encoder) {
            present_own = MatMul(x, w) present_encoder = Neg(encoded)
            a = ReduceSum(present_own, one) b = ReduceSum(present_encoder, one) y = Add(a, b)
        }>
}"""
W, X, ENCODED = normal(4, 4), normal(2, 80, 4), normal(2, 3, 4)


def new_stream(engine):
    model = parse(MODEL, w=W, one=[1], nothing=np.zeros((0, 1, 4), np.float32))
    return InferenceSession(model, engine=engine).stream()


def follow(stream, steps, rows=slice(None)):
    for start, stop in steps:
        feeds = {"x": X[rows, start:stop], "encoded": ENCODED[rows], "use_cache_branch": np.array([start > 0])}
        want = (X[rows, :stop] @ W).sum(1, keepdims=True) - ENCODED[rows].sum(1, keepdims=True)
        assert_same(stream.run(None, feeds), [want], 1e-4, 1e-4)


def test_each_branch_goes_on_from_the_other(engine):
    stream = new_stream(engine)
    follow(stream, [(0, 3), (3, 4), (4, 5), (5, 79)])
    follow(copy.copy(stream), [(79, 80)])
    follow(stream, [(0, 2), (2, 3), (3, 4)], slice(1))
    assert_same([*map(stream.state.get, ("past_own", "past_encoder"))], [X[:1, :4] @ W, -ENCODED[:1]], 1e-4, 1e-4)


def test_the_branch_with_a_past_writes_it_in_place(compilations):
    follow(new_stream("compiled"), [(0, 3), (3, 4), (4, 5)])
    assert [len(program.body[-1].aliases) for program in compilations] == [0, 1]


@pytest.mark.parametrize(("flag", "message"), [({}, "No value is fed"), ({"use_cache_branch": [True] * 2}, "expects")])
def test_the_flag_is_checked(flag, message):
    with pytest.raises(FeedError, match=f"{message}.*use_cache_branch|use_cache_branch.*{message}"):
        new_stream("numpy").run(None, {"x": X, "encoded": ENCODED, **flag})
