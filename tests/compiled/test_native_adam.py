"""The routine for Adam's update, held to its composite."""

import numpy as np
import pytest

import onnxloom
from onnxloom.graph.model import PRIVATE
from support.models import assert_same, run, single_node
from support.native import check_native, normal

DECAYS = [0.9, 0.1, 0.99, 0.01, 1e-3]
PLACES = np.array([0, 2, 0, 0, 1, 0])


def update(shape, dtype=np.float32, *, size=0.1, keep=1, is_sound=True, places=None):
    weight, mean, square = (normal(*shape, dtype=dtype, seed=seed) for seed in range(3))
    gradient = normal(*(shape if places is None else (3, *shape[1:])), dtype=dtype, seed=3)
    if places is not None:
        # Row 0 was never read. Rows 2 and 3 have one average each, in their last number.
        gradient[0] = mean[[0, 3]] = square[[0, 2]] = mean[2, :-1] = square[3, :-1] = 0
    factors = (np.array(value, dtype) for value in (size, DECAYS, 0.5, keep))
    inputs = [weight, mean, np.abs(square), gradient, *factors, np.array(is_sound)]
    return single_node("AdamUpdate", inputs if places is None else [*inputs, places], 1, PRIVATE, n_outputs=3)


def in_place(model, feeds, threads=1):
    session, feeds = onnxloom.InferenceSession(model, threads=threads), {name: x.copy() for name, x in feeds.items()}
    binding = session.io_binding()
    values = {name: onnxloom.OrtValue(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for number in range(3):
        binding.bind_ortvalue_output(f"y{number}", values[f"x{number}"])
    session.run_with_iobinding(binding)
    return [feeds[f"x{number}"] for number in range(3)]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((), {}),
        ((301, 333), {"keep": 0.9}),
        ((5, 7), {"dtype": np.float64, "size": np.arange(5).reshape(5, 1)}),
        ((5, 7), {"is_sound": False}),
        ((6, 19), {"places": PLACES}),
        ((6, 32), {"places": PLACES}),
        ((6, 19), {"places": PLACES, "keep": 0.9}),
    ],
)
def test_it_updates_as_the_composite_does(compilations, shape, options):
    model, feeds = update(shape, **options)
    check_native(model, feeds)
    assert_same(in_place(model, feeds, threads=2), run(model, feeds))
    assert len(compilations[-1].body[-1].aliases) == 3


def test_an_average_that_only_decays_ends_at_zero():
    model, feeds = update((6, 19), places=PLACES)
    feeds["x1"][0] = feeds["x2"][0] = np.finfo(np.float32).tiny
    _, mean, square = in_place(model, feeds)
    assert not mean[0].any() and not square[0].any()


@pytest.mark.parametrize("place", [3, -4])
def test_a_place_outside_the_gradient_is_refused(place):
    model, feeds = update((6, 19), places=np.where(PLACES == 2, place, PLACES))
    with pytest.raises(onnxloom.RunError, match="AdamUpdate"):
        run(model, feeds, "compiled")
