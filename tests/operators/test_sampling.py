"""Random operators draw from the right distribution, and honour their seed."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import onnxloom
from support.draws import run_node
from support.models import assert_same, single_node

HALVES = np.full((4, 50), 0.5, np.float32)
NODES = {
    "RandomNormal": ([], {"shape": [4, 50]}),
    "RandomUniform": ([], {"shape": [4, 50]}),
    "RandomNormalLike": ([HALVES], {}),
    "RandomUniformLike": ([HALVES], {}),
    "Bernoulli": ([HALVES], {}),
    "Multinomial": ([HALVES], {"sample_size": 50}),
    "Dropout": ([HALVES, np.float32(0.5), np.bool_(True)], {}),
}


@pytest.mark.parametrize("op_type", NODES)
def test_a_seed_fixes_the_draw_and_no_seed_draws_anew(op_type, engine):
    inputs, attributes = NODES[op_type]

    def two_runs(seed):
        # Constant inputs tempt load-time folding.
        model, feeds = single_node(op_type, inputs, constants=range(len(inputs)), seed=seed, **attributes)
        session = onnxloom.InferenceSession(model, engine=engine)
        return [session.run(None, feeds)[0] for _ in range(2)]

    first, second = (0, -1) if op_type == "Dropout" else (0.0, 0.5)
    assert np.array_equal(two_runs(first), two_runs(first))
    assert not np.array_equal(two_runs(first), two_runs(second))
    assert not np.array_equal(*two_runs(None))


def test_normal_and_uniform_moments():
    normal = run_node("RandomNormal", shape=[20_000], mean=3.0, scale=2.0, seed=1.0, dtype=TensorProto.DOUBLE)
    assert_same(np.array([normal.mean(), normal.std()]), np.array([3.0, 2.0]), 0.02)
    uniform = run_node("RandomUniform", shape=[20_000], low=-1.0, high=5.0, seed=1.0)
    assert_same(np.array([uniform.min(), uniform.mean(), uniform.max()]), np.float32([-1, 2, 5]), 0.02)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_uniform_never_rounds_up_to_its_bound(dtype):
    drawn = run_node("RandomUniformLike", np.zeros(20_000, dtype), seed=1.0, opset=22)
    assert drawn.dtype == dtype
    assert 0.99 < drawn.max() < 1


def test_bernoulli_and_multinomial_frequencies():
    chances = np.array([0, 0.2, 0.8, 1])
    assert_same(run_node("Bernoulli", np.tile(chances, (20_000, 1)), seed=1.0).mean(0), chances, 0.05, 0)
    logits = np.array([[-np.inf, 1000, 1000 + np.log(4)], [0, 0, -np.inf]])
    samples = run_node("Multinomial", logits, sample_size=20_000, seed=1.0)
    assert samples.dtype == np.int32
    shares = np.array([np.bincount(row, minlength=3) / 20_000 for row in samples])
    assert_same(shares, np.array([[0, 0.2, 0.8], [0.5, 0.5, 0]]), 0.05, 0)


def test_dropout_scales_what_it_keeps():
    y, mask = run_node("Dropout", np.ones(20_000, np.float16), np.float32(0.75), True, seed=1, n_outputs=2)
    assert_same(y, mask * np.float16(4))
    assert abs(mask.mean() - 0.25) < 0.01


def test_old_dropout_has_a_float_mask_and_trains_only_before_opset_7():
    assert_same(run_node("Dropout", HALVES, opset=7, n_outputs=2), [HALVES, np.ones_like(HALVES)])
    assert_same(run_node("Dropout", HALVES, opset=10, n_outputs=2), [HALVES, np.ones_like(HALVES, bool)])
    assert_same(run_node("Dropout", HALVES, opset=6, is_test=1), HALVES)
    assert set(run_node("Dropout", HALVES, opset=6).ravel().tolist()) == {0, 1}
