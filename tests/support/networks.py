"""Holds drawn nodes of the neural-network operators to an oracle, and their inferred shapes to their results."""

import numpy as np
from onnx import numpy_helper

import onnxloom
from support.draws import HALF_FLOATS, Draw, run_oracle
from support.models import assert_same, run, run_reference, single_node


def reference(op_type, inputs, options):
    with np.errstate(all="ignore"):
        return run_reference(*single_node(op_type, inputs, **options))


def check_network_nodes(op_type, make, count=30, oracle=run_oracle, exact_shapes=True):
    """`make(draw)` gives inputs and options. The oracle works in float32 on the same values, whatever their type."""
    for number in range(count):
        inputs, options = make(Draw(op_type, number))
        try:
            check_node(op_type, inputs, options, oracle, exact_shapes)
        except Exception as error:
            error.add_note(f"draw {number}: {[x if x is None else (x.dtype.name, x.shape) for x in inputs]} {options}")
            raise


def check_node(op_type, inputs, options, oracle=run_oracle, exact_shapes=True, tolerance=1e-4):
    dtype = inputs[0].dtype
    floats = dtype in HALF_FLOATS or dtype.kind == "f"
    singles = [x.astype(np.float32) if floats and x is not None and x.dtype == dtype else x for x in inputs]
    got = run(*single_node(op_type, inputs, **options))
    want = oracle(op_type, singles, options)
    assert got[0].dtype == (dtype if floats and want[0].dtype.kind == "f" else want[0].dtype)
    want = [np.asarray(w).astype(g.dtype) if w.dtype.kind == "f" else w for g, w in zip(got, want, strict=True)]
    assert_same(got, want, 2**-7 if dtype in HALF_FLOATS else tolerance, tolerance)
    check_shapes(*single_node(op_type, inputs, **options), got, exact_shapes)


def check_shapes(model, feeds, results, exact=True):
    """Gives every axis a symbol, and requires the formulas to accept the real sizes and to give the results'."""
    sizes = {}
    for info in list(model.graph.input):
        value = feeds[info.name]
        if value.dtype.kind == "i" and value.ndim < 2:
            model.graph.initializer.append(numpy_helper.from_array(value, info.name))
            model.graph.input.remove(info)
            continue
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            dim.dim_param = f"{info.name}_{axis}"
            sizes[dim.dim_param] = value.shape[axis]
    shapes = onnxloom.infer_shapes(model).resolve(sizes)
    for info, result in zip(model.graph.output, results, strict=True):
        inferred = shapes[info.name]
        assert inferred.dtype == result.dtype
        assert inferred.shape == result.shape if exact else inferred.is_compatible(result)


def window_attributes(draw, rank, dilated=True, auto_pad=True):
    """A kernel with its strides, dilations and pads, and spatial sizes that it fits."""
    kernel = [draw.between(1, 3) for _ in range(rank)]
    attributes = {"kernel_shape": kernel, "strides": [draw.between(1, 3) for _ in kernel]}
    dilations = [1] * rank
    if auto_pad and draw.between(0, 2) == 0:
        attributes["auto_pad"] = draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        # onnxruntime pads by a negative amount when a stride passes the kernel.
        attributes["strides"] = [draw.between(1, size) for size in kernel]
    else:
        attributes["pads"] = [draw.between(0, size - 1) for size in kernel * 2]
        if dilated and "dilations" in draw.schema.attributes:
            dilations = attributes["dilations"] = [draw.between(1, 2) for _ in kernel]
    return attributes, [(k - 1) * d + draw.between(d, 5) for k, d in zip(kernel, dilations, strict=True)]
