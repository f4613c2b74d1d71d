"""TopK and Unique in native code."""

import numpy as np
import pytest

from support.draws import int64
from support.models import parse
from support.native import check_native, check_node, check_refused, normal

TYPES = {"float": "f4", "double": "f8", "int64": "i8", "uint64": "u8", "uint32": "u4", "int8": "i1"}


def awkward(shape, dtype, distinct):
    """Values from the whole range of the type, with ties."""
    rng, dtype = np.random.default_rng([distinct, *shape]), np.dtype(dtype)
    values = rng.integers(0, 256, distinct * dtype.itemsize, np.uint8).view(dtype)
    if dtype.kind == "f":
        values = np.append(values, np.array([np.nan, np.inf, -np.inf, 0, -0.0], dtype))
    return rng.choice(values, shape)


@pytest.mark.parametrize(("name", "largest"), [(name, number % 2) for number, name in enumerate(TYPES)])
def test_any_k_from_data(name, largest):
    model = parse(f"g ({name}[B, N] x, int64[1] k) => (y, i) {{ y, i = TopK <largest = {largest}> (x, k) }}")
    cases = [(0, 0), (5, 0), (7, 3), (48, 48), (49, 49), (300, 1), (3000, 200), (700, 650)]
    feeds = (
        {"x": awkward((2, length), TYPES[name], distinct), "k": int64([k])}
        for length, k in cases
        for distinct in (1, 40, 5000)
    )
    check_native(model, *feeds, rtol=0, atol=0)


def test_a_long_list_along_an_inner_axis():
    check_node("TopK", normal(2, 900, 3), int64([300]), axis=1, n_outputs=2, constants=[1])


@pytest.mark.parametrize("k", [-1, 6])
def test_a_k_that_does_not_fit_is_refused(k):
    check_refused("TopK", normal(5), int64([k]), n_outputs=2)


@pytest.mark.parametrize(("name", "in_order"), [(name, number % 2) for number, name in enumerate(TYPES)])
def test_unique_elements(name, in_order):
    model = parse(f"g ({name}[B, N] x) => (y, a, b, c) {{ y, a, b, c = Unique <sorted = {in_order}> (x) }}")
    feeds = ({"x": awkward((2, n), TYPES[name], distinct)} for n in (0, 1, 20, 500) for distinct in (1, 9, 900))
    check_native(model, *feeds, rtol=0, atol=0)


@pytest.mark.parametrize("in_order", [0, 1])
@pytest.mark.parametrize(("shape", "axis"), [((90, 3), 0), ((2, 70, 2), 1), ((0, 2), 0), ((3, 0), 0)])
def test_unique_slices(shape, axis, in_order):
    x = np.float32(normal(*shape) > 0)
    check_node("Unique", x, axis=axis, sorted=in_order, n_outputs=4, peer=bool(x.size))
