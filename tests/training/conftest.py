"""Most of these tests fit many weights to a few rows on purpose, and small forests are monotone by chance."""

import warnings

import pytest

from onnxloom.estimators import MonotonicityWarning, OverfittingWarning


@pytest.fixture(autouse=True)
def quiet_fits():
    warnings.simplefilter("ignore", MonotonicityWarning)
    warnings.simplefilter("ignore", OverfittingWarning)
    warnings.filterwarnings("ignore", "The model does not name the columns")
