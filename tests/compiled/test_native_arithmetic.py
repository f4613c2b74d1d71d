"""Element-wise operators at the corners of their domains."""

import numpy as np
import pytest

import onnxloom
from onnxloom.graph.model import PRIVATE
from support.models import run, single_node
from support.native import check_native


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5, 0, 1, -1, 2, -3, 4.5, np.inf, np.nan])
def test_powers_of_zeros_and_infinities_are_those_of_c(engine, dtype, exponent):
    base = np.array([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        # On scalars NumPy calls C's pow.
        want = np.array([number ** dtype(exponent) for number in base])
    (got,) = run(*single_node("Pow", [base, dtype(exponent)], constants=[1]), engine)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("constants", [[], [1, 2]])
@pytest.mark.parametrize(
    ("bounds", "want"),
    [
        ((0, 6), [0, 0, -0.0, 0, 6, 6, np.nan]),
        ((-6, 0), [-6, -1, -0.0, 0, 0, 0, np.nan]),
        ((2, 1), [1, 1, 1, 1, 1, 1, np.nan]),
        ((np.nan, 6), [np.nan] * 7),
        ((0, np.nan), [np.nan] * 7),
    ],
)
def test_clip_keeps_nan_and_a_zero_within_its_bounds(constants, bounds, want):
    x, want = np.float32([-np.inf, -1, -0.0, 0, 7, np.inf, np.nan]), np.float32(want)
    (got,) = run(*single_node("Clip", [x, *np.float32(bounds)], constants=constants), "compiled")
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint32])
@pytest.mark.parametrize(("op_type", "attributes"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
def test_integer_division_by_a_tensor(op_type, attributes, dtype):
    numbers = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, -7, -1, 1, 2, 6, 7, 100]).astype(dtype)
    divisors = numbers[numbers != 0][:7]
    model, feeds = single_node(op_type, [numbers[:, None], divisors], **attributes)
    with pytest.raises(onnxloom.RunError, match="divided by zero"):
        check_native(model, feeds).run(None, feeds | {"x1": divisors - divisors[3]})


def test_the_error_function_in_float64():
    x = np.concatenate([np.linspace(-7, 7, 2001), [1e-300, -1e-9, 40, np.inf, -np.inf, np.nan]])
    check_native(*single_node("Erf", [x]), rtol=2e-15, atol=0)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 2e-7), (np.float64, 1e-13)])
def test_the_probit_transform(dtype, rtol):
    tails = np.geomspace(np.finfo(dtype).tiny, 0.5, 500)
    p = np.concatenate([tails, 1 - tails, np.linspace(0, 1, 501), [-0.1, 1.1, np.nan]]).astype(dtype)
    model, feeds = single_node("Probit", [p], 1, PRIVATE)
    check_native(model, feeds, rtol=rtol, atol=0)
