"""Fourier transforms, windows and filter banks in native code."""

import numpy as np
import pytest

from support.draws import int64
from support.models import parse
from support.native import check_native, check_node, check_refused, normal


@pytest.mark.parametrize(("inverse", "onesided", "parts"), [(0, 0, 2), (0, 1, 1), (1, 0, 1), (1, 1, 2)])
def test_any_length_that_only_a_run_shows(inverse, onesided, parts):
    node = f"DFT <inverse = {inverse}, onesided = {onesided}> (x, n)"
    model = parse(f"g (double[B, N, {parts}] x, int64 n) => (y) {{ y = {node} }}")
    lengths = [*range(1, 19), 60, 97, 128, 1001]
    cases = [(3, 9, n) for n in lengths] + [(2, n, n) for n in lengths] + [(0, 4, 4)]
    feeds = ({"x": normal(rows, size, parts, dtype=np.float64), "n": int64(n)} for rows, size, n in cases)
    check_native(model, *feeds, rtol=0, atol=1e-12)


@pytest.mark.parametrize("length", [1, 8, 60, 7 * 11 * 13, 34])
def test_frames_side_by_side(length):
    model = parse(f"g (float[B, {length}, 2] x) => (y) {{ y = DFT(x) }}")
    check_native(model, *({"x": normal(rows, length, 2)} for rows in (1, 11, 150)), threads=2)


@pytest.mark.parametrize("axis", [0, 1, -2])
def test_an_axis_from_data(axis):
    check_node("DFT", normal(4, 6, 5, 1), None, int64(axis), onesided=1, peer=axis != 0)
    check_node("DFT", normal(4, 6, 5, 2), int64(7), int64(axis), constants=[1, 2], open_sizes=True, peer=axis != 0)


def test_a_frame_of_nan_leaves_its_neighbours_alone():
    x = normal(5, 12, 1)
    x[2, 3] = np.nan
    (y,) = check_node("DFT", normal(5, 12, 1)).run(None, {"x0": x})
    assert np.isnan(y[2, :, 0]).all() and np.isfinite(np.delete(y, 2, 0)).all()


@pytest.mark.parametrize("constants", [(), (1, 2, 3)])
@pytest.mark.parametrize(("length", "onesided"), [(20, 1), (17, 0)])
def test_short_time_transform(length, onesided, constants):
    inputs = normal(2, 100, 1), int64(5), normal(length), int64(length)
    session = check_node("STFT", *inputs, onesided=onesided, constants=constants, open_sizes=True)
    feeds = {f"x{place}": value for place, value in enumerate(inputs) if place not in constants}
    # A vocoder takes the phase of every bin.
    assert not session.run(None, feeds)[0][:, :, [0, -1] if onesided else 0, 1].any()


def test_frames_that_do_not_fit_are_refused():
    for step, length in ((0, 4), (-1, 4), (2, 11), (2, 0)):
        check_refused("STFT", normal(1, 10, 1), int64(step), None, int64(length))
    check_refused("DFT", normal(1, 10, 1), int64(0))
    check_refused("DFT", normal(1, 10, 1), None, int64(-1))


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("name", ["Hann", "Hamming", "Blackman"])
def test_windows(name, periodic):
    model = parse(f"g (int64 n) => (y) {{ y = {name}Window <periodic = {periodic}, output_datatype = 11> (n) }}")
    check_native(model, *({"n": int64(n)} for n in (0, 1, 2, 401)), rtol=0, atol=1e-14)


@pytest.mark.parametrize(("bands", "length", "low"), [(8, 16, 0), (80, 400, 20), (40, 512, 300)])
def test_mel_weights(bands, length, low):
    check_node("MelWeightMatrix", int64(bands), int64(length), int64(16000), np.float32(low), np.float32(7600))
