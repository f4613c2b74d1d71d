"""Fourier transforms, losses and optimizer steps."""

import numpy as np
import pytest
from scipy.signal import windows

import onnxloom
from support.draws import int64, run_node
from support.models import assert_same, run_onnxruntime, single_node
from support.networks import check_network_nodes, check_node, check_shapes, reference


def test_dft():
    def make(draw):
        inverse, onesided = draw.flag(), draw.flag()
        parts = 1 + inverse if onesided else draw.between(1, 2)
        x = draw.tensor((2, *(draw.between(2, 6) for _ in range(draw.between(1, 2))), parts), draw.dtype())
        length = draw.between(2, 8) if draw.flag() else None
        return draw.node(x, dft_length=length, axis=draw.between(1, x.ndim - 2), inverse=inverse, onesided=onesided)

    check_network_nodes("DFT", make, 30, reference)


def test_small_bins_of_a_float32_signal_keep_their_digits(engine):
    signal = np.cos(np.arange(20) * np.pi / 5).astype(np.float32)
    model, feeds = single_node("STFT", [signal.reshape(1, -1, 1), int64(5), None, int64(20)], constants=[1, 3])
    (got,) = onnxloom.InferenceSession(model, engine=engine).run(None, feeds)
    np.testing.assert_allclose(got[0, 0] @ [1, 1j], np.fft.rfft(signal.astype(np.float64)), rtol=1e-6, atol=1e-14)


def test_stft():
    def make(draw):
        onesided, length = draw.flag(), draw.between(2, 8)
        x = draw.tensor((2, draw.between(8, 20), 1 if onesided else draw.between(1, 2)), draw.dtype())
        window = draw.tensor(length, x.dtype, 0, 1) if draw.flag() else None
        stated = length if window is None or draw.flag() else None
        return draw.node(x, frame_step=draw.between(1, 4), window=window, frame_length=stated, onesided=onesided)

    check_network_nodes("STFT", make, 20)


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize(
    ("op_type", "opset", "coefficients"),
    [
        ("HannWindow", 17, [0.5, 0.5]),
        ("BlackmanWindow", 17, [0.42, 0.5, 0.08]),
        ("HammingWindow", 17, [25 / 46, 21 / 46]),
        ("HammingWindow", 29, np.array([0.54, 0.46], np.float32).tolist()),
    ],
)
def test_cosine_windows(op_type, opset, coefficients, periodic):
    for size in (0, 2, 7, 16):
        model, feeds = single_node(op_type, [int64(size)], opset, periodic=periodic, output_datatype=11)
        y = run_node(op_type, int64(size), opset=opset, periodic=periodic, output_datatype=11)
        assert_same(y, windows.general_cosine(size, coefficients, sym=not periodic), 1e-12, 1e-12)
        check_shapes(model, feeds, [y])


@pytest.mark.parametrize("sizes", [(8, 16, 8192, 0, 4096), (40, 512, 16000, 20, 7600), (80, 400, 16000, 125, 8000)])
def test_mel_weight_matrix(sizes):
    inputs = [*map(int64, sizes[:3]), *(np.array(edge, np.float32) for edge in sizes[3:])]
    model, feeds = single_node("MelWeightMatrix", inputs)
    y = run_node("MelWeightMatrix", *inputs)
    assert_same([y], run_onnxruntime(model, feeds))
    check_shapes(model, feeds, [y])


@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_losses(op_type):
    def make(draw):
        x = draw.tensor((5, 4, *draw.shape(0, 2, empty=False)), draw.dtype())
        labels = draw.tensor((5, *x.shape[2:]), draw.dtype(1), 0, 3)
        settings = {"reduction": draw.choice(["none", "sum", "mean"]), "n_outputs": len(draw.schema.outputs)}
        if draw.flag():
            labels[0] = settings["ignore_index"] = draw.choice([-100, 0, 9])
        return draw.node(x, labels, draw.tensor(4, x.dtype, 0.5, 2) if draw.flag() else None, **settings)

    check_network_nodes(op_type, make, 20, reference)


def test_an_ignored_label_hides_an_infinite_score():
    x = np.array([[-np.inf, -1.0], [-2.0, -3.0]])
    assert run_node("NegativeLogLikelihoodLoss", x, int64([-100, 1]), ignore_index=-100) == 3
    with pytest.raises(onnxloom.RunError, match="outside the 2 classes"):
        run_node("NegativeLogLikelihoodLoss", x, int64([2, 1]))


@pytest.mark.parametrize("turn", [0, 3])
@pytest.mark.parametrize(
    ("op_type", "kinds", "attributes"),
    [
        ("Adagrad", 3, {"decay_factor": 0.1}),
        ("Adam", 4, {"norm_coefficient_post": 0.05}),
        ("Momentum", 3, {"alpha": 0.9, "beta": 0.5, "mode": "standard"}),
        ("Momentum", 3, {"alpha": 0.9, "beta": 0.5, "mode": "nesterov"}),
    ],
)
def test_optimizer_steps(op_type, kinds, attributes, turn):
    rng = np.random.default_rng(turn)
    tensors = [rng.random(shape, np.float32) for shape in [(2, 3), (4,)] * kinds]
    options = {"opset": 1, "domain": "ai.onnx.preview.training", "n_outputs": 2 * kinds - 2, "norm_coefficient": 0.1}
    check_node(op_type, [np.array(0.1, np.float32), int64(turn), *tensors], options | attributes, reference)
