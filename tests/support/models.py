"""Small models, and the runtimes that check them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxloom

IR_VERSION = 10


def parse(text, opset=21, **initializers):
    """A model from ONNX's text syntax, less its header."""
    header = f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "ai.onnx.ml": 3, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in initializers.items())
    return model


def single_node(op_type, inputs, opset=21, domain="", n_outputs=1, constants=(), **attributes):
    """A model of one node, and its feeds. An input of None is omitted; positions in `constants` are initializers."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    values = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    stored = {names[index] for index in constants}
    feeds = {name: value for name, value in values.items() if name not in stored}
    outputs = [f"y{index}" for index in range(n_outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, domain=domain, **attributes)],
        op_type,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for n, v in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in values.items() if name in stored],
    )
    opsets = {"": 21, domain: opset}
    imports = [helper.make_opsetid(name, version) for name, version in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION), feeds


def run(model, feeds, engine="numpy"):
    return onnxloom.InferenceSession(model, engine=engine).run(None, feeds)


def run_onnxruntime(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_reference(model, feeds):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, feeds)


def assert_same(got, want, rtol=1e-5, atol=1e-6):
    """Structure, shape and dtype are equal, and numbers close."""
    if want is None:
        assert got is None
    elif isinstance(want, list | tuple):
        assert isinstance(got, list) and len(got) == len(want)
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item, rtol, atol)
    elif isinstance(want, dict):
        assert sorted(map(str, got)) == sorted(map(str, want))
        by_text = {str(key): value for key, value in got.items()}
        np.testing.assert_allclose([by_text[str(key)] for key in want], list(want.values()), rtol, atol)
    else:
        _assert_same_tensor(got, np.asarray(want), rtol, atol)


def _assert_same_tensor(got, want, rtol, atol):
    assert isinstance(got, np.ndarray)
    assert (got.shape, got.dtype) == (want.shape, np.dtype(object) if want.dtype.kind == "U" else want.dtype)
    if want.dtype.kind in "OUiub":
        np.testing.assert_array_equal(got, want)
    elif want.dtype.type.__module__ == "numpy":
        np.testing.assert_allclose(got, want, rtol, atol)
    else:
        np.testing.assert_allclose(got.astype(np.float32), want.astype(np.float32), rtol, atol)
