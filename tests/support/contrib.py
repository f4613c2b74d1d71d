"""Holds a node of com.microsoft to onnxruntime, which defines it."""

import numpy as np
from onnx import helper

import onnxloom
from onnxloom.graph.model import MICROSOFT
from support.models import assert_same, run_onnxruntime, single_node
from support.native import is_native, kernels_run


def contrib_node(op_type, inputs, attributes=None, **options):
    """`attributes` is for one whose name `single_node` takes for itself."""
    model, feeds = single_node(op_type, inputs, 1, MICROSOFT, **options)
    model.graph.node[0].attribute.extend(helper.make_attribute(*pair) for pair in (attributes or {}).items())
    return model, feeds


def check_contrib(op_type, inputs, free=2, steps=0, atol=2e-5, select=lambda results: results, **options):
    """Both engines agree with it, the compiled one natively, and the inferred shapes are those of the results.

    The first `free` axes of each fed input get symbols. Quantized results may be `steps` apart, where a tie rounds
    the other way. `select` gives the parts of the results that are specified.
    """
    model, feeds = contrib_node(op_type, inputs, **options)
    want, sizes = run_onnxruntime(model, feeds), {}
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


def integers(dtype, *shape, high=None):
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max + 1) if high is None else (0, high)
    return np.asarray(np.random.default_rng([1, *shape]).integers(low, high, shape), dtype)
