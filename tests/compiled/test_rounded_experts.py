"""QMoE with `accuracy_level=4` rounds its rows, for no more error than onnxruntime's."""

import numpy as np
import pytest

import onnxloom
from support.contrib import contrib_node, integers
from support.models import assert_same, run, run_onnxruntime
from support.native import normal


def experts(bits, block, zeros, tokens=15, width=128):
    def layer(rows, seed):
        shape = (3, rows, width // block)
        scales = (abs(normal(*shape, seed=seed)) + 0.5) / 2**bits / 4
        origins = integers(np.uint8, 3, rows, -(-shape[-1] * bits // 8)) if zeros else None
        return [integers(np.uint8, 3, rows, width * bits // 8), scales, normal(3, rows)], origins

    (up, up_zeros), (down, down_zeros) = layer(2 * width, 0), layer(width, 1)
    inputs = [normal(tokens, width), normal(tokens, 3), *up, *down, None, None, None, up_zeros, down_zeros]
    stored = [position for position, value in enumerate(inputs) if position > 1 and value is not None]
    options = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
    options |= {"expert_weight_bits": bits, "block_size": block, "accuracy_level": 4}
    model, feeds = contrib_node("QMoE", inputs, constants=stored, **options)
    for info in model.graph.input:
        info.type.tensor_type.shape.dim[0].dim_param = "N"
    return model, feeds


def errors(model, feeds):
    """Of the compiled engine and of onnxruntime."""
    (want,) = run(model, feeds)
    answers = *run(model, feeds, "compiled"), *run_onnxruntime(model, feeds)
    return [np.linalg.norm(got - want) / np.linalg.norm(want) for got in answers]


def test_on_every_level(level):
    assert 1e-6 < errors(*experts(8, 16, zeros=True, width=48))[0] < 2e-2


@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 32, False), (4, 128, True), (2, 32, True)])
def test_the_error_is_no_more_than_onnxruntimes(bits, block, zeros):
    own, peer = errors(*experts(bits, block, zeros))
    assert 1e-6 < own <= 1.02 * peer


def test_a_token_does_not_depend_on_the_others_or_on_the_threads():
    model, feeds = experts(4, 32, zeros=True, tokens=200)
    feeds["x0"][3, 5], feeds["x0"][4, 7] = np.nan, np.inf
    one, two = (onnxloom.InferenceSession(model, threads=threads) for threads in (1, 2))
    (whole,) = one.run(None, feeds)
    assert np.flatnonzero(~np.isfinite(whole).all(axis=1)).tolist() == [3, 4]
    assert_same(two.run(None, feeds), [whole], 0, 0)
    for rows in (slice(9, 10), slice(5, 8), slice(0, 0)):
        assert_same(one.run(None, {name: x[rows] for name, x in feeds.items()}), [whole[rows]], 0, 0)
