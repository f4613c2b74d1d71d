"""The `device` parameter. A stand-in for CuPy checks what can be checked with no GPU."""

import pickle
import sys

import numpy as np
import pytest

from onnxloom.estimators import TrainingError
from onnxloom.graph.load import load_model
from onnxloom.opset.prepare import prepare_model
from onnxloom.training.fitting.cuda import Cuda
from support.cupy_stand_in import OnDevice, stand_in
from support.finite_differences import differentiated
from support.gradient_table import CASES
from support.models import assert_same, parse, run
from support.training import class_data, classifier, load_case, normal, regression_data, regressor


def assert_trains_as_on_the_cpu(device):
    text = "g (float[N,3] x) => (float[N,3] y) { h = Gemm(x, w, b)\n r = Relu(h)\n z = MatMul(r, v)\n y = Softmax(z) }"
    model, (x, y) = parse(text, w=normal(3, 5), b=normal(5), v=normal(5, 3)), class_data()
    cpu, gpu = (classifier(model, device=d, penalty="l2").fit(x, y, X_val=x, y_val=y) for d in ("cpu", device))
    np.testing.assert_allclose(gpu.validation_loss_curve_, cpu.validation_loss_curve_, rtol=1e-4)
    for name, value in cpu.trained_coef_.items():
        np.testing.assert_allclose(gpu.trained_coef_[name], value, atol=1e-4)
    return gpu


def assert_runs_as_on_the_cpu(model, feeds):
    device, prepared = Cuda(0), prepare_model(load_model(model))
    with np.errstate(all="ignore"):
        results = device.function(prepared)([device.put(feeds[name]) for name in prepared.graph.input_names])
    assert_same([device.get(result) for result in results], run(model, feeds), rtol=1e-4, atol=1e-5)


def test_a_network_trains_as_on_the_cpu(gpu):
    assert_trains_as_on_the_cpu("cuda")


def test_weights_and_optimizer_state_stay_on_the_device(monkeypatch):
    fetched, chosen = stand_in(monkeypatch, lambda: 2)
    fitted = assert_trains_as_on_the_cpu("cuda:1")
    assert set(chosen) == {1}
    assert fetched.count((3, 5)) == 3  # The weight and its two slots, once, at the end.
    monkeypatch.setitem(sys.modules, "cupy", None)
    restored = pickle.loads(pickle.dumps(fitted))
    assert restored.device == "cuda:1"
    assert restored.predict(class_data()[0]).tolist() == fitted.predict(class_data()[0]).tolist()


def test_the_state_stays_on_the_gpu_between_partial_fits(monkeypatch, tmp_path):
    fetched, _ = stand_in(monkeypatch)
    on_gpu, on_cpu = (classifier(device=device, learning_rate=0.1) for device in ("cuda", "cpu"))
    for _ in range(3):
        losses = [estimator.partial_fit(*class_data()).loss_curve_[-1] for estimator in (on_gpu, on_cpu)]
    assert losses[0] == pytest.approx(losses[1]) and not any(shape[1:] == (3,) for shape in fetched)
    on_gpu.save_checkpoint(tmp_path / "state")
    for restored in (pickle.loads(pickle.dumps(on_gpu)), classifier().load_checkpoint(tmp_path / "state"), on_gpu):
        np.testing.assert_allclose(restored.predict_proba(class_data()[0]), on_cpu.predict_proba(class_data()[0]), 1e-4)
    losses = [each.set_params(device="cpu").partial_fit(*class_data()).loss_curve_[-1] for each in (on_gpu, on_cpu)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_with_no_gpu_fit_says_so(monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(TrainingError, match=r"needs a GPU.*not installed.*onnxloom\[cuda12\].*onnxloom\[cuda13\]"):
        regressor(device="cuda").fit(*regression_data())
    stand_in(monkeypatch, no_driver)
    with pytest.raises(TrainingError, match=r"no GPU 'cuda:0'.*InsufficientDriver"):
        regressor(device="cuda").fit(*regression_data())
    stand_in(monkeypatch, lambda: 1)
    with pytest.raises(TrainingError, match="no GPU 'cuda:1': CUDA finds 1"):
        regressor(device="cuda:1").fit(*regression_data())


def test_a_cupy_for_another_version_of_cuda_is_not_called_missing(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart.so.12: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(TrainingError, match=r"CuPy does not load \(libcudart.so.12.*onnxloom\[cuda13\]"):
        regressor(device="cuda").fit(*regression_data())


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: np.maximum.reduce(x),
        lambda x: np.logaddexp.accumulate(x),
        lambda x: np.multiply.at(x, 0, 2),
        lambda x: np.add(x, 1, where=True),
        lambda x: x + np.ones(3),
        lambda x: np.ones(3)[x.argmax()],
        lambda x: np.take_along_axis(np.ones(3), x.argmax(keepdims=True), 0),
        lambda x: np.empty((2, 3)).__setitem__(0, x),
        lambda x: x.__setitem__(slice(None), np.ones(3)),
        lambda x: x.max(initial=0),
        lambda x: np.median(x),
    ],
)
def test_the_stand_in_refuses_what_cupy_refuses(misuse):
    misuse(np.ones(3))
    with pytest.raises((TypeError, NotImplementedError)):
        misuse(OnDevice(np.ones(3)))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}-{case.opset}-")
@pytest.mark.thorough
def test_each_gradient_rule_runs_on_the_device(case, gpu):
    """A step restates many operators as simpler ones, and the loss on a holdout runs them as they are."""
    model, feeds, wrt = case.build(np.float32)
    assert_runs_as_on_the_cpu(model, feeds)
    assert_runs_as_on_the_cpu(*differentiated(model, feeds, wrt)[:2])


def test_long_and_single_tap_pooling_windows(gpu):
    text = "g (float[2,2,3,20] x) => (y, i) { y, i = MaxPool <kernel_shape = [1, 17]> (x) }"
    assert_runs_as_on_the_cpu(parse(text), {"x": normal(2, 2, 3, 20)})


def test_a_loop_stacks_a_state_that_starts_on_the_host(gpu):
    text = """g (float[2] x) => (y, stack) { zero = ConstantOfShape(two)
        y, stack = Loop(turns, "", zero) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] o) {
            d = Identity(c)\n t = Add(s, x)\n o = Identity(s) }> }"""
    assert_runs_as_on_the_cpu(parse(text, two=[2], turns=np.array(3)), {"x": normal(2)})


NETWORKS = """torch_cnn_legacy torch_embedding_bag_legacy torch_encoder_legacy torch_gru_legacy torch_lstm_legacy
lgbm_regressor_nan nusvr_sigmoid"""
CLASSIFIERS = "forest_multiclass lgbm_multiclass_strings logreg_binary_zipmap nusvc_proba"


@pytest.mark.parametrize("name", [*NETWORKS.split(), *CLASSIFIERS.split()])
def test_an_export_trains_as_on_the_cpu(name, gpu):
    model, feeds = load_case(name)
    make, y = classifier if name in CLASSIFIERS.split() else regressor, run(model, feeds)[0][::-1]
    y = y.reshape(-1) if make is classifier else y
    params = {"max_iter": 2, "batch_size": len(y), "optimizer": "momentum", "anchor": 0.1}
    cpu, cuda = (make(model, device=device, **params).fit(feeds, y, None, feeds, y) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(cuda.validation_loss_curve_, cpu.validation_loss_curve_, rtol=1e-5)
    for weight, value in cpu.trained_coef_.items():
        np.testing.assert_allclose(cuda.trained_coef_[weight], value, atol=1e-6)
