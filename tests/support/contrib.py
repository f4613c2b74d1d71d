"""Holds a node of com.microsoft to onnxruntime, which defines it."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import onnxloom
from onnxloom.graph.model import MICROSOFT
from support.models import assert_same, run, run_onnxruntime, single_node
from support.native import is_native, kernels_run


def contrib_node(op_type, inputs, attributes=None, **options):
    """`attributes` is for one whose name `single_node` takes for itself."""
    model, feeds = single_node(op_type, inputs, 1, MICROSOFT, **options)
    if op_type == "MultiHeadAttention" and len(model.graph.output) == 4:  # onnxruntime infers no type for the scores.
        model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    model.graph.node[0].attribute.extend(helper.make_attribute(*pair) for pair in (attributes or {}).items())
    return model, feeds


def _in_shared_caches(model, feeds):
    """onnxruntime runs SparseAttention only with past and present bound to one buffer."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(value.copy()) for name, value in feeds.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def check_contrib(op_type, inputs, free=2, steps=0, atol=2e-5, select=lambda results: results, **options):
    """Both engines agree with it, the compiled one natively, and the inferred shapes are those of the results.

    The first `free` axes of each fed input get symbols. Quantized results may be `steps` apart, where a tie rounds
    the other way. `select` gives the parts of the results that are specified.
    """
    model, feeds = contrib_node(op_type, inputs, **options)
    want, sizes = (_in_shared_caches if op_type == "SparseAttention" else run_onnxruntime)(model, feeds), {}
    for info in model.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim[:free]):
            dim.dim_param = f"n{feeds[info.name].shape[axis]}"
            sizes[dim.dim_param] = feeds[info.name].shape[axis]
    for engine in ("numpy", "compiled"):
        session = onnxloom.InferenceSession(model, engine=engine)
        got = session.run(None, feeds)
        if steps:
            assert (got[0].dtype, got[0].shape) == (want[0].dtype, want[0].shape)
            differences = np.abs(got[0].astype(int) - want[0])
            assert differences.max() <= steps and differences.mean() < 0.1
        else:
            assert_same(select(got), select(want), 1e-4, atol)
    assert is_native(session, feeds), kernels_run(session, feeds)
    shapes = onnxloom.infer_shapes(model).resolve(sizes)
    assert all(shapes[info.name].is_compatible(y) for info, y in zip(model.graph.output, want, strict=True))
    assert all(shapes[info.name].shape is not None for info in model.graph.output)


def check_invalid(op_type, inputs, named, **options):
    """Both engines refuse the node, in words that match `named`."""
    model, feeds = contrib_node(op_type, inputs, **options)
    for engine in ("numpy", "compiled"):
        with pytest.raises(onnxloom.OnnxLoomError, match=named):
            run(model, feeds, engine)


def integers(dtype, *shape, high=None):
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max + 1) if high is None else (0, high)
    return np.asarray(np.random.default_rng([1, *shape]).integers(low, high, shape), dtype)
