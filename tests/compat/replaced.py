"""What a library sees after `replace_onnxruntime`. test_replace_onnxruntime.py runs these."""

import pickle

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import onnxloom
from onnxloom.replace import real_session_class
from support.models import assert_same, parse, single_node

X, W = np.float32([[1, -2], [3, 4]]), np.float32([[1, 2], [0, 1]])
MODEL = parse("g (float[N,2] x) => (float[N,2] y) { y = MatMul(x, w) }", w=W).SerializeToString()
if_installed = pytest.mark.skipif(real_session_class() is None, reason="it needs onnxruntime itself")


def test_sessions_are_onnxlooms():
    class Named(ort.InferenceSession):
        def __init__(self, model, **keywords):
            super().__init__(model, **keywords)
            self.name = "mine"

    before = ort.InferenceSession
    onnxloom.replace_onnxruntime()
    plain = ort.InferenceSession(path_or_bytes=MODEL)
    for session in (plain, pickle.loads(pickle.dumps(plain)), Named(MODEL, providers=ort.get_available_providers())):
        assert isinstance(session, onnxloom.InferenceSession) and isinstance(session, before)
        assert isinstance(session.get_session_options(), ort.SessionOptions)
        assert_same(session.run(None, {"x": X}), [X @ W])
    assert ort.InferenceSession is before


def test_what_the_options_were_given_is_obeyed():
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-W)
    options.add_free_dimension_override_by_name("N", 2)
    options.add_initializer("w", value)
    session = ort.InferenceSession(MODEL, options)
    assert session.get_inputs()[0].shape == [2, 2]
    assert_same(session.run(None, {"x": X}), [X @ -W])
    with pytest.raises(onnxloom.OnnxLoomError, match="cannot load it"):
        options.register_custom_ops_library("ops.so")


def test_bindings_take_and_give_its_values():
    session, place = ort.InferenceSession(MODEL), ort.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32)
    binding = ort.IOBinding(session)
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
    for bind in (lambda: binding.bind_output("y"), lambda: binding.bind_ortvalue_output("y", place)):
        bind()
        session.run_with_iobinding(binding)
        (result,) = binding.get_outputs()
        assert isinstance(result, ort.OrtValue)
        assert_same(result.numpy(), X @ W)
    assert_same(place.numpy(), X @ W)


@pytest.mark.parametrize("x", [np.array(2.0), np.zeros((0, 3), "f4"), np.array([True]), np.float16([1])])
def test_any_tensor_is_bound_by_address(x):
    model, _ = single_node("Identity", [x])
    session, y = ort.InferenceSession(model.SerializeToString()), np.zeros_like(x)
    binding = session.io_binding()
    binding.bind_input("x0", "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
    binding.bind_output("y0", "cpu", 0, x.dtype.type, x.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_same([y, *binding.copy_outputs_to_cpu()], [x, x])


def running(text, feeds):
    return lambda make: make(parse(text).SerializeToString()).run(None, feeds)


def bound_to_nothing(make):
    (session := make(MODEL)).run_with_iobinding(session.io_binding())


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda make: make("nowhere.onnx"), errors.NoSuchFile),
        (lambda make: make(b"junk"), errors.InvalidProtobuf),
        (lambda make: make(MODEL).run(None, {}), ValueError),
        (lambda make: make(MODEL).run(None, {"x": X[0]}), errors.InvalidArgument),
        (lambda make: make(MODEL).run(["z"], {"x": X}), errors.InvalidArgument),
        (running("g (float[N] x) => (y) { y = Unheard(x) }", {}), errors.InvalidGraph),
        (running("g (float[N] x) => (y) { y = local.Unheard(x) }", {}), errors.Fail),
        (running("g (float[N,2] x) => (y) <int64 i = {7}> { y = Gather(x, i) }", {"x": X}), errors.InvalidArgument),
        (running("g (float[N,2] x) => (y) <int64[1] s = {7}> { y = Reshape(x, s) }", {"x": X}), errors.Fail),
        (bound_to_nothing, RuntimeError),
    ],
)
def test_except_clauses_keep_working(fault, kind):
    for make in filter(None, (real_session_class(), ort.InferenceSession)):
        with pytest.raises(kind) as caught:
            fault(make)
    twin = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(twin, onnxloom.OnnxLoomError) and isinstance(twin, kind) and str(twin) == str(caught.value)


def test_compare_reaches_the_real_one():
    # onnxruntime has no kernel for this, so a refusal shows that it was asked.
    model = parse("g (bfloat16[N] x) => (y) { y = Sin(x) }", opset=22)
    refusal = "onnxruntime cannot run" if real_session_class() else "needs it installed"
    with pytest.raises(onnxloom.OnnxLoomError, match=refusal):
        onnxloom.compare(model, {"x": [1.0]})


@if_installed
def test_its_quantizer_still_works(tmp_path):
    from onnxruntime import quantization

    class Rows(quantization.CalibrationDataReader):
        rows = iter([{"x": X}])

        def get_next(self):
            return next(self.rows, None)

    plain, ready, quantized = (tmp_path / f"{name}.onnx" for name in ("plain", "ready", "quantized"))
    plain.write_bytes(MODEL)
    quantization.quant_pre_process(plain, ready, skip_symbolic_shape=True)
    quantization.quantize_static(ready, quantized, Rows())
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(quantized).graph.node}
    assert_same(ort.InferenceSession(quantized).run(None, {"x": X}), [X @ W], atol=0.1)
