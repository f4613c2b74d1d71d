"""Holds the compiled engine against the NumPy engine, and tells which kernels it ran."""

import numpy as np

import onnxloom
from support.models import assert_same


def kernels_run(session, feeds):
    return [kernel for cost in session.profile(feeds, runs=1).nodes for kernel in cost.kernels]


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
