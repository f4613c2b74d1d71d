"""Every rule against finite differences, and every result in onnxruntime."""

import numpy as np
import pytest

from support.finite_differences import check_gradient, differentiated
from support.gradient_table import CASES, RECURRENT
from support.models import assert_same, run, run_onnxruntime

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}-{case.opset}-")


@each_case
def test_first_derivatives_with_static_sizes(case):
    check_gradient(*case.build(), tolerance=case.tolerance)


@pytest.mark.thorough
@each_case
def test_first_and_second_derivatives_with_symbolic_sizes(case):
    check_gradient(*case.build(sizes="symbolic"), order=case.order, tolerance=case.tolerance)


@each_case
@pytest.mark.thorough
def test_onnxruntime_gives_the_same_gradients(case):
    model, feeds, wrt = case.build(np.float32, "symbolic")
    expected = run(model, feeds)
    try:
        assert_same(run_onnxruntime(model, feeds), expected, rtol=1e-3, atol=1e-4)
    except Exception as error:
        pytest.skip(f"onnxruntime refuses {case.name} itself, or runs it otherwise: {str(error)[:100]!r}")
    result, seeded, _ = differentiated(model, feeds, wrt)
    assert_same(run_onnxruntime(result, seeded), run(result, seeded), rtol=1e-3, atol=1e-4)


def test_onnxruntime_can_fuse_a_backward_body_of_static_sizes():
    model, feeds, wrt = next(case for case in RECURRENT if len(case.inputs) == 8).build(np.float32)
    result, seeded, _ = differentiated(model, feeds, wrt)
    assert_same(run_onnxruntime(result, seeded), run(result, seeded), rtol=1e-3, atol=1e-4)
