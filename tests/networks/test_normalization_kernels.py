import numpy as np
import pytest

from onnxloom import RunError
from support.draws import run_node
from support.networks import check_network_nodes, reference


def image(draw, dtype, channels=None, rank=None):
    sizes = [draw.between(2, 4) for _ in range(rank or draw.between(1, 3))]
    return draw.tensor((draw.between(1, 3), channels or draw.between(1, 5), *sizes), dtype)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_family(op_type):
    def make(draw):
        x = draw.tensor(draw.shape(1), draw.dtype())
        return draw.node(x, axis=draw.axis(x.ndim))

    check_network_nodes(op_type, make)


def test_log_softmax_keeps_small_results_and_survives_masks():
    y = run_node("LogSoftmax", np.array([0, -50, -np.inf], np.float32))
    np.testing.assert_allclose(y, [-np.exp(-50), -50, -np.inf], rtol=1e-6)


def test_batch_normalization():
    def make(draw):
        x = image(draw, draw.dtype())
        spatial = draw.opset > 8 or draw.flag()
        parameters = [draw.tensor(x.shape[1:2] if spatial else x.shape[1:], x.dtype, 0.5, 2) for _ in range(4)]
        training = int(draw.opset >= 14 and draw.flag())
        settings = {"epsilon": 0.01, "momentum": 0.7, "spatial": int(spatial), "training_mode": training}
        return draw.node(x, *parameters, n_outputs=1 + 2 * training, **settings)

    check_network_nodes("BatchNormalization", make)


def test_old_batch_normalization_trains_when_asked_for_its_statistics():
    x, one, zero = np.array([[1.0], [5.0]]), np.ones(1), np.zeros(1)
    results = run_node("BatchNormalization", x, one, zero, zero, one, opset=9, n_outputs=5, epsilon=0.0, momentum=0.5)
    assert [result.ravel().tolist() for result in results] == [[-1, 1], [1.5], [2.5], [3], [4]]


def test_instance_normalization():
    def make(draw):
        x = image(draw, draw.dtype())
        return draw.node(x, *draw.tensor((2, x.shape[1]), x.dtype), epsilon=0.01)

    check_network_nodes("InstanceNormalization", make, 15)


def test_group_normalization():
    def make(draw):
        groups = draw.between(1, 3)
        x = image(draw, draw.dtype(), groups * draw.between(1, 3))
        return draw.node(x, *draw.tensor((2, x.shape[1]), x.dtype), num_groups=groups, epsilon=0.01)

    check_network_nodes("GroupNormalization", make, 15)


def test_group_normalization_18_has_parameters_by_group():
    x = np.array([[[0.0], [2.0], [10.0], [30.0]]])
    y = run_node(
        "GroupNormalization", x, np.array([1.0, 2.0]), np.array([0.0, 5.0]), opset=18, num_groups=2, epsilon=0.0
    )
    assert y.ravel().tolist() == [-1, 1, 3, 7]


@pytest.mark.parametrize(
    ("op_type", "parameters", "n_outputs"), [("LayerNormalization", 2, 3), ("RMSNormalization", 1, 1)]
)
def test_layer_normalization(op_type, parameters, n_outputs):
    def make(draw):
        x = image(draw, draw.dtype())
        axis = draw.axis(x.ndim)
        weights = [draw.tensor(x.shape[axis:], x.dtype) for _ in range(draw.between(1, parameters))]
        return draw.node(x, *weights, axis=axis, epsilon=0.01, n_outputs=n_outputs)

    check_network_nodes(op_type, make, 20)


def test_layer_normalization_keeps_float64_precision():
    x = 1e9 + np.array([[-1.0, 1.0]])
    assert run_node("LayerNormalization", x, np.ones(2), epsilon=0.0).tolist() == [[-1, 1]]


def test_lp_normalization():
    def make(draw):
        x = image(draw, draw.dtype())
        x[0] = 0
        return draw.node(x, axis=draw.axis(x.ndim), p=draw.between(1, 2))

    check_network_nodes("LpNormalization", make, 15)


def test_mean_variance_normalization():
    def make(draw):
        x = image(draw, draw.dtype(), 4, 2)
        return draw.node(x, axes=draw.choice([[0, 2, 3], [1, 2], [1, 2, 3]]))

    check_network_nodes("MeanVarianceNormalization", make, 15, reference)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
def test_lrn_follows_its_formula(size):
    x = np.random.default_rng(size).normal(size=(2, 4, 3))
    sums = [(x[:, max(0, c - (size - 1) // 2) : c + size // 2 + 1] ** 2).sum(1) for c in range(4)]
    y = run_node("LRN", x, size=size, alpha=0.5, beta=0.75, bias=2.0)
    np.testing.assert_allclose(y, x / (2 + 0.5 / size * np.stack(sums, 1)) ** 0.75, rtol=1e-12)


def test_an_empty_batch_is_normalised():
    x, ones = np.empty((0, 2, 3), np.float32), np.ones(2, np.float32)
    assert run_node("InstanceNormalization", x, ones, ones).shape == x.shape
    assert run_node("GroupNormalization", x, ones, ones, num_groups=2).shape == x.shape
    assert run_node("BatchNormalization", x, ones, ones, ones, ones).shape == x.shape


def test_parameters_must_match_the_channels():
    with pytest.raises(RunError, match="2 channels"):
        run_node("InstanceNormalization", np.ones((1, 2, 3)), np.ones(3), np.ones(3))
