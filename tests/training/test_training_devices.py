"""The `device` parameter. A stand-in for CuPy checks what can be checked with no GPU."""

import contextlib
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from onnxloom.estimators import TrainingError
from support.models import parse
from support.training import class_data, classifier, normal, regression_data, regressor


class OnDevice(np.lib.mixins.NDArrayOperatorsMixin):
    """Like a CuPy array, it serves NumPy's dispatch protocols, and never converts or mixes with a host array."""

    def __init__(self, array):
        self._array = np.asarray(array)

    def __array__(self, *arguments, **keywords):
        raise TypeError("implicit conversion to a NumPy array")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return _on_device(getattr(ufunc, method), inputs, keywords)

    def __array_function__(self, function, types, arguments, keywords):
        return _on_device(function, arguments, keywords)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._array, name)
        return (lambda *a, **k: _on_device(found, a, k)) if callable(found) else _wrapped(found)

    def __getitem__(self, index):
        return _wrapped(self._array[index])

    def __len__(self):
        return len(self._array)

    def __bool__(self):
        return bool(self._array)

    def __float__(self):
        return float(self._array)


def _on_device(function, arguments, keywords):
    return _wrapped(function(*_unwrapped(arguments), **{key: _unwrapped(value) for key, value in keywords.items()}))


def _unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array meets an array on the device")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrapped, value))
    return value._array if isinstance(value, OnDevice) else value


def _wrapped(value):
    return OnDevice(value) if isinstance(value, np.ndarray | np.generic) else value


def stand_in(monkeypatch, count_devices):
    fetched, chosen = [], []

    def asnumpy(array):
        if isinstance(array, OnDevice):
            fetched.append(array.shape)
        return array._array if isinstance(array, OnDevice) else array

    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDeviceCount=count_devices),
        Device=lambda index: contextlib.nullcontext(chosen.append(index)),
    )
    cupy = SimpleNamespace(cuda=cuda, asnumpy=asnumpy, asarray=lambda a: a if isinstance(a, OnDevice) else OnDevice(a))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return fetched, chosen


def assert_trains_as_on_the_cpu(device):
    text = "g (float[N,3] x) => (float[N,3] y) { h = Gemm(x, w, b)\n r = Relu(h)\n z = MatMul(r, v)\n y = Softmax(z) }"
    model, (x, y) = parse(text, w=normal(3, 5), b=normal(5), v=normal(5, 3)), class_data()
    cpu, gpu = (classifier(model, device=d, penalty="l2").fit(x, y, X_val=x, y_val=y) for d in ("cpu", device))
    np.testing.assert_allclose(gpu.validation_loss_curve_, cpu.validation_loss_curve_, rtol=1e-4)
    for name, value in cpu.trained_coef_.items():
        np.testing.assert_allclose(gpu.trained_coef_[name], value, atol=1e-4)
    return gpu


def test_on_a_real_gpu():
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    if not cupy.cuda.is_available():
        pytest.skip("there is no GPU")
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


def test_with_no_gpu_fit_says_so(monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(TrainingError, match=r"needs a GPU.*onnxloom\[cuda\]"):
        regressor(device="cuda").fit(*regression_data())
    stand_in(monkeypatch, no_driver)
    with pytest.raises(TrainingError, match=r"no GPU 'cuda:0'.*InsufficientDriver"):
        regressor(device="cuda").fit(*regression_data())
    stand_in(monkeypatch, lambda: 1)
    with pytest.raises(TrainingError, match="no GPU 'cuda:1': CUDA finds 1"):
        regressor(device="cuda:1").fit(*regression_data())
