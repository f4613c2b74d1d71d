"""Native random numbers. They have no seed, so each bound is one that chance passes less than once in a billion."""

import numpy as np
import pytest
from scipy import stats

import onnxloom
from support.models import assert_same, parse, run, single_node
from support.native import kernels_run

COUNT = 100_000


@pytest.mark.parametrize("kind", ["float", "double"])
@pytest.mark.parametrize(
    ("node", "law"),
    [
        ("RandomNormalLike<mean = 3.0, scale = 2.0>", stats.norm(3, 2)),
        ("RandomUniformLike<low = -1.0, high = 4.0>", stats.uniform(-1, 5)),
    ],
)
def test_draws_follow_their_law_and_are_independent(node, law, kind):
    model = parse(f"g ({kind}[N, 10] X) => ({kind}[N, 10] A, {kind}[N, 10] B) {{ A = {node}(X)\n B = {node}(X) }}")
    feeds = {"X": np.zeros((COUNT // 10, 10), np.float32 if kind == "float" else np.float64)}
    session = onnxloom.InferenceSession(model, threads=2)
    draws = [y.ravel() for _ in range(3) for y in session.run(None, feeds)]
    assert "native:elementwise" in kernels_run(session, feeds)
    assert all(stats.kstest(y, law.cdf).pvalue > 1e-11 for y in draws)
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1), np.roll(draws[0], COUNT // 2)])
    assert np.abs(correlations - np.eye(len(correlations))).max() < 8 / COUNT**0.5


@pytest.mark.parametrize("attributes", [{}, {"dtype": 9}, {"dtype": 7}])
def test_bernoulli_gives_one_with_the_chance_that_it_is_given(attributes):
    chances = np.float32([0, 0.1, 0.9, 1])
    model, feeds = single_node("Bernoulli", [np.tile(chances, (COUNT, 1))], **attributes)
    session = onnxloom.InferenceSession(model)
    (y,) = session.run(None, feeds)
    assert "native:elementwise" in kernels_run(session, feeds)
    assert y.dtype == run(model, feeds)[0].dtype
    assert_same(y.mean(0, np.float64), np.float64(chances), 0, 0.01)
    assert y[:, 3].all()
    assert not y[:, 0].any()


def test_a_uniform_draw_never_reaches_the_upper_end():
    model, feeds = single_node("RandomUniform", [], shape=[1000], low=1.0, high=1 + 2.0**-22)
    assert set(run(model, feeds, "compiled")[0].tolist()) == {1, 1 + 2.0**-23}


@pytest.mark.filterwarnings("ignore:.*because it has a seed:RuntimeWarning")
def test_a_seeded_node_draws_the_same_on_both_engines():
    model, feeds = single_node("RandomNormal", [], shape=[50], seed=4.0)
    assert_same(run(model, feeds, "compiled"), run(model, feeds), 0, 0)
