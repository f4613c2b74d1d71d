"""Holds the compiled engine against the NumPy engine, and tells which kernels it ran."""

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.kernels import Kernel
from onnxloom.compiler.statements import walk
from support.models import assert_same, run_onnxruntime, single_node


def kernels_run(session, feeds):
    return [kernel for cost in session.profile(feeds, runs=1).nodes for kernel in cost.kernels]


def kernels_of(program):
    return [statement for statement in walk(*program.body) if isinstance(statement, Kernel) and statement.calls]


def is_native(session, feeds):
    return all(kernel.startswith("native:") for kernel in kernels_run(session, feeds))


def check_native(model, *all_feeds, rtol=2e-5, atol=2e-5, threads=1, cache=None):
    """Every node runs natively, and gives NumPy's answers. Returns the compiled session."""
    compiled = onnxloom.InferenceSession(model, threads=threads, cache=cache)
    plain = onnxloom.InferenceSession(model, engine="numpy", threads=threads)
    for feeds in all_feeds:
        want = plain.run(None, feeds)
        # The second run takes the shortcut.
        for _ in range(2):
            assert_same(compiled.run(None, feeds), want, rtol, atol)
        assert is_native(compiled, feeds), kernels_run(compiled, feeds)
    return compiled


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def check_node(op_type, *inputs, open_sizes=False, peer=True, rtol=2e-5, atol=2e-5, **options):
    """One node runs natively, and gives the answers of NumPy and of its `peer`, onnxruntime.

    With `open_sizes`, the feeds of floats declare a name for each size above 1.
    """
    model, feeds = single_node(op_type, inputs, **options)
    for info in model.graph.input if open_sizes else ():
        for size in info.type.tensor_type.shape.dim if feeds[info.name].dtype.kind == "f" else ():
            if size.dim_value != 1:
                size.dim_param = f"S{size.dim_value}"
    session = check_native(model, feeds, rtol=rtol, atol=atol)
    if peer:
        assert_same(session.run(None, feeds), run_onnxruntime(model, feeds), max(rtol, 1e-3), max(atol, 1e-3))
    return session


def check_refused(op_type, *inputs, **options):
    """Native code stays inside its buffers, and the run fails."""
    model, feeds = single_node(op_type, inputs, **options)
    with pytest.raises(onnxloom.RunError):
        onnxloom.InferenceSession(model, engine="compiled").run(None, feeds)
