"""Holds a native operator on images against both oracles, with sizes that are fixed or open."""

import numpy as np
import pytest

import onnxloom
from support.models import assert_same, run_onnxruntime, single_node
from support.native import check_native


def open_node(op_type, inputs, fixed=(), also=(), **options):
    """As `single_node`, with open sizes for the fed inputs that are no vectors.

    `fixed` and `also` list (input, axis) pairs that are left as they are, or opened though they are of a vector.
    """
    model, feeds = single_node(op_type, inputs, **options)
    for info in model.graph.input:
        dims = info.type.tensor_type.shape.dim
        for axis, dim in enumerate(dims if len(dims) > 1 or (int(info.name[1:]), 0) in also else ()):
            if (int(info.name[1:]), axis) not in fixed:
                dim.dim_param = f"{info.name}_{axis}"
    return model, feeds


def fed(feeds, *values):
    """Other values for the same inputs."""
    return dict(zip(feeds, map(np.asarray, values), strict=True))


def check_with_onnxruntime(model, feeds, *other_feeds, tolerance=2e-5):
    """The other feeds are held against the NumPy engine alone."""
    session = check_native(model, feeds, *other_feeds, rtol=tolerance, atol=tolerance)
    assert_same(session.run(None, feeds), run_onnxruntime(model, feeds), 1e-4, 1e-4)
    return session


def check_refused(session, feeds, cause):
    with pytest.raises(onnxloom.RunError, match=cause):
        session.run(None, feeds)
