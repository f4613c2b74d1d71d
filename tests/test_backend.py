"""onnxloom.backend, and ONNX's own operator cases through it."""

import re
import unittest
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxloom
from onnxloom import backend
from support.models import assert_same, parse

# No faithful run matches these by value: Bernoulli's are one random draw, and the expanded LogSoftmax graphs round
# to zero, in their own type, the tiny results that they expect.
UNMATCHABLE = re.compile(r"test_bernoulli|test_logsoftmax_small_log_probability.*_expanded")
# What the manual lists as left to NumPy. Any other fallback fails its case.
ON_NUMPY = (
    "The ImageDecoder ",
    ".*because it has a seed",
    ".*because it has no native form for (float[48]|u?int[24])",
    ".*because the length of a list of sizes or positions is not constant",
    ".*'AffineGrid_.*because only a run shows the type or rank",
)
X = np.float32([[1, -2]])


@pytest.mark.thorough
@pytest.mark.filterwarnings(*(f"ignore:{message}:RuntimeWarning" for message in ON_NUMPY))
def test_onnx_node_cases_pass_on_both_engines():
    from onnx.backend.test import BackendTest

    class Runner(BackendTest):
        @classmethod
        def assert_similar_outputs(cls, ref_outputs, outputs, *args, **kwargs):
            # ONNX's own comparison takes the length of each tensor in a sequence, and so fails on a scalar.
            for want, got in zip(ref_outputs, outputs, strict=True):
                pair = (want, got) if isinstance(want, list) else ([want], [got])
                assert isinstance(pair[1], list)
                super().assert_similar_outputs(*pair, *args, **kwargs)

    faults = []
    for engine in ("numpy", "compiled"):
        chosen = SimpleNamespace(
            prepare=partial(backend.prepare, engine=engine), supports_device=backend.supports_device
        )
        with warnings.catch_warnings(action="ignore"):
            cases = Runner(chosen, __name__).test_cases["OnnxBackendNodeModelTest"]
        names = [name for name in vars(cases) if name.endswith("_cpu") and not UNMATCHABLE.match(name)]
        result = unittest.TestSuite(map(cases, names)).run(unittest.TestResult())
        assert result.testsRun > 2000
        for case, report in (*result.failures, *result.errors, *result.skipped):
            faults.append(f"{case.id().rpartition('.')[2]} [{engine}] {' '.join(report.split())[-200:]}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("inputs", [X, [X], {"x": X}], ids=["array", "list", "dict"])
def test_outputs_are_read_by_position_or_name(inputs):
    outputs = backend.run_model(parse('g (float[1,2] x) => (y, "z/0") { y = Neg(x) "z/0" = Abs(x) }'), inputs)
    assert_same([outputs[0], outputs["z/0"], outputs.y], [-X, abs(X), -X])


def test_run_node():
    assert_same(list(backend.run_node(onnx.helper.make_node("Add", ["x", "x"], ["y"]), [X, X])), [2 * X])
    clip = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_same(backend.run_node(clip, [X, np.float32(0)])[0], np.float32([[0, -2]]))
    old_clip = onnx.helper.make_node("Clip", ["x"], ["y"], min=0.0)
    assert_same(backend.run_node(old_clip, [X], opset_version=6)[0], np.float32([[1, 0]]))


def test_own_kernel_makes_a_model_compatible():
    model, operators = parse("g (float[1,2] x) => (y) { y = local.Twice(x) }"), {("local", "Twice"): lambda x: 2 * x}
    assert not backend.is_compatible(model)
    assert backend.is_compatible(model, operators=operators)
    assert_same(backend.prepare(model, operators=operators).run([X])[0], 2 * X)


def test_refusals():
    model = parse("g (float[1,2] x) => (y) { y = Neg(x) }")
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")
    with pytest.raises(onnxloom.OnnxLoomError, match="CUDA"):
        backend.prepare(model, "CUDA")
    with pytest.raises(onnxloom.FeedError, match="given 2"):
        backend.run_model(model, [X, X])
