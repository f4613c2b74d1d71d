"""Element-wise operators at the corners of their domains."""

import numpy as np
import pytest

from support.models import run, single_node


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
