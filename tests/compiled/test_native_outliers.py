"""A value far from its neighbours, or one that is not finite, reaches only the results that it is an input of."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import onnxloom
from onnxloom.compiler.lowering import convolution
from onnxloom.compiler.targets import target
from onnxloom.compiler.targets.levels import LEVELS
from onnxloom.runtime import programs
from support.models import parse, single_node
from support.native import check_native, kernels_run, normal

# Tests that choose the tiles must not share executables.
pytestmark = pytest.mark.usefixtures("compilations")

MENDING = "native:uneven tiles"
OUTLIERS = [1e4, 1e9, -1e38, np.inf, -np.inf, np.nan, 1e-9, 0]
# A channel of a pixel, a whole pixel, a corner, a region, and a region of one channel.
PLACES = [np.s_[0, -1, 5, 6], np.s_[0, :, 4, 3], np.s_[0, :, -1, -1], np.s_[0, :, 2:7, 5:], np.s_[0, 1, 6:, :7]]


def direct(x, w, group=1, pads=(1, 1, 1, 1)):
    """In float64."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = sliding_window_view(padded.reshape(len(x), group, -1, *padded.shape[2:]), (3, 3), axis=(3, 4))
    y = np.einsum("ngchwij,gfcij->ngfhw", windows, w.astype(float).reshape(group, -1, *w.shape[1:]))
    return y.reshape(len(x), len(w), *y.shape[3:])


def assert_right_for_its_terms(got, x, w, *geometry):
    want, terms = direct(x, w, *geometry), direct(np.abs(x), np.abs(w), *geometry)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (np.abs(got[finite] - want[finite]) <= 2e-5 * terms[finite]).all()


def spoilt(x, place, value):
    x = x.copy()
    x[place] = value
    return x


def convolving(w, group=1, pads=(1, 1, 1, 1), threads=1):
    node = f"y = Conv <pads = {list(pads)}, group = {group}> (x, w)"
    model = parse(f"g (float[N, {w.shape[1] * group}, H, W] x) => (y) {{ {node} }}", w=w)
    return onnxloom.InferenceSession(model, engine="compiled", threads=threads)


@pytest.fixture(params=[2, 4])
def side(request, monkeypatch):
    monkeypatch.setattr(convolution, "tile_side", lambda *_: request.param)


@pytest.mark.parametrize(
    ("depth", "per_group", "group", "pads", "vector_bytes"),
    [(32, 16, 1, (1, 1, 1, 1), 32), (37, 17, 2, (0, 2, 1, 0), 64), (18, 16, 1, (0, 0, 0, 0), 16)],
)
def test_tiles_keep_an_outlier_in_its_own_windows(side, depth, per_group, group, pads, vector_bytes, monkeypatch):
    own, name = target.host_target(), f"vectors of {vector_bytes}"
    monkeypatch.setitem(LEVELS, name, own.abilities._replace(vector_bytes=vector_bytes))
    monkeypatch.setattr(programs, "host_target", lambda: own._replace(level=name))
    w, x = normal(per_group * group, depth, 3, 3) / 200, normal(1, depth * group, 10, 11)
    # An infinity times these is NaN, and a large value adds nothing.
    w[0, :, 0], w[1, :, 1, 1] = 0, 0
    session = convolving(w, group, pads)
    assert MENDING in kernels_run(session, {"x": x})
    for image in (spoilt(x, place, value) for place in PLACES for value in OUTLIERS if value or place in PLACES[:3]):
        assert_right_for_its_terms(session.run(None, {"x": image})[0], image, w, group, pads)


def test_windows_of_zeros_give_exactly_zero(side):
    w, x = normal(16, 16, 3, 3), spoilt(normal(1, 16, 13, 14), np.s_[..., 3:, 6:], 0)
    assert_right_for_its_terms(convolving(w).run(None, {"x": x})[0], x, w)


def test_ordinary_tiles_are_not_computed_twice(side, monkeypatch, tmp_path):
    """The two ways round differently, so equal bits show that no tile was written over."""
    w = normal(16, 32, 3, 3)
    x = np.pad(normal(2, 32, 9, 11).clip(0), [(0, 0), (0, 0), (1, 0), (0, 1)])
    got = convolving(w).run(None, {"x": x})[0]
    monkeypatch.setenv("ONNXLOOM_CACHE_DIR", str(tmp_path / "unguarded"))
    monkeypatch.setattr(convolution, "winograd", lambda *arguments, own=convolution.winograd: own(*arguments[:-1]))
    unguarded = convolving(w)
    assert MENDING not in kernels_run(unguarded, {"x": x})
    np.testing.assert_array_equal(got, unguarded.run(None, {"x": x})[0])


def _scaled_channel(w, x):
    w[:, 0], x[:, 0] = w[:, 0] * 1e-6, x[:, 0] * 1e6
    x[0, 1, 4, 4] = 1e6


def _channel_that_one_filter_ignores(w, x):
    w[3, 0], x[:, 0] = 0, 1e9
    x[0, 1, 4, 4] = 1e7


def _channel_that_all_filters_ignore(w, x):
    w[:, 0], x[0, 0, 3:5, 3:5] = 0, 3e38


def _filters_of_one_channel(w, x):
    w *= np.eye(16, dtype=w.dtype)[..., None, None]
    x[0, 1, :5] *= 1e-9


def _large_everywhere(w, x):
    w *= 1e-10
    x[...] = np.sign(x) * 3e38


def _weights_that_overflow_in_another_basis(w, x):
    w[2], x[...] = 3e38, x * 1e-10


def _infinite_weight(w, x):
    w[2, 3, 0, 0] = np.inf


def _no_weights(w, x):
    w[...], x[0, 0, 4, 4] = 0, np.inf


@pytest.mark.parametrize(
    "change",
    [
        _scaled_channel,
        _channel_that_one_filter_ignores,
        _channel_that_all_filters_ignore,
        _filters_of_one_channel,
        _large_everywhere,
        _weights_that_overflow_in_another_basis,
        _infinite_weight,
        _no_weights,
    ],
)
def test_tiles_with_unusual_weights(change, monkeypatch):
    monkeypatch.setattr(convolution, "tile_side", lambda *_: 4)
    change(w := normal(16, 16, 3, 3), x := normal(1, 16, 9, 10))
    assert_right_for_its_terms(convolving(w).run(None, {"x": x})[0], x, w)


def test_mended_tiles_depend_on_neither_batch_nor_threads(side):
    w, x = normal(32, 32, 3, 3) / 17, normal(3, 32, 90, 120)
    x[0, :, 40:50, 30:70], x[1, 3, ::9, ::7], x[2, :, 77:] = 1e9, np.nan, 0
    alone, team = convolving(w), convolving(w, threads=3)
    assert {MENDING, "native:tiled"} <= set(kernels_run(team, {"x": x}))
    singly = [team.run(None, {"x": image[None]})[0] for image in x]
    for session in (alone, team):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.concatenate(singly))
    assert_right_for_its_terms(singly[0][..., 30:60, 20:40][..., 1:-1, 1:-1], x[:1, :, 30:60, 20:40], w, 1, (0,) * 4)
    assert team.run(None, {"x": x[:0]})[0].shape == (0, 32, 90, 120)


LAYERS = "c = Conv <pads = [1, 1, 1, 1]> (x, w, b) r = Relu(c) d = Conv <pads = [1, 1, 1, 1]> (r, w) y = Add(d, r)"
SCAN = "Scan <num_scan_inputs = 1, body = turn ({}x) => ({}y) {{ {} }}>"


@pytest.mark.parametrize(
    "text",
    [
        f"g (float[T, 16, 9, 10] xs) => (y) {{ x = Identity(xs) {LAYERS} }}",
        f"g (float[T, 2, 16, 9, 10] xs) => (ys) {{ ys = {SCAN.format('', '', LAYERS)} (xs) }}",
        f"""g (float[T, 2, 16, 9, 10] xs) => (last, ys) {{ first = ReduceMin <keepdims = 0> (xs, zero)
            last, ys = {SCAN.format("s, ", "t, ", LAYERS.replace("(x,", "(s,") + " t = Max(x, s)")} (first, xs) }}""",
    ],
    ids=["layers", "scan", "recurrence"],
)
def test_mended_tiles_reach_their_readers(text, monkeypatch):
    monkeypatch.setattr(convolution, "tile_side", lambda *_: 4)
    xs = normal(3, *[2] * ("Scan" in text), 16, 9, 10)
    xs[1, ..., 5, 4, 4] = np.nan
    check_native(parse(text, w=normal(16, 16, 3, 3) / 12, b=normal(16), zero=np.array([0])), {"xs": xs})


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes"),
    [
        ("Conv", [normal(19, 1, 3, 3)], {"group": 19, "pads": [1] * 4}),
        ("Conv", [normal(5, 19, 3, 2)], {"pads": [1] * 4, "dilations": [2, 1], "strides": [1, 2]}),
        ("ConvTranspose", [normal(19, 5, 3, 1)], {"strides": [2, 2], "output_padding": [1, 1]}),
        ("AveragePool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}),
        ("Resize", [None, np.float32([1, 1, 3, 2])], {"mode": "cubic", "exclude_outside": 1}),
    ],
)
def test_other_windows_keep_an_outlier_to_themselves(op_type, constants, attributes):
    x, given = normal(2, 19, 7, 10), [place for place, own in enumerate(constants, 1) if own is not None]
    model, _ = single_node(op_type, [x, *constants], constants=given, **attributes)
    session = onnxloom.InferenceSession(model, engine="compiled")
    clean = session.run(None, {"x0": x})[0]
    for place in [(0, 0, 0, 0), (0, 18, 6, 9), (1, 16, 3, 4)]:
        unmoved = session.run(None, {"x0": spoilt(x, place, 100)})[0] == clean
        assert 0.9 < unmoved.mean() < 1
        for value in (1e30, np.inf, np.nan):
            np.testing.assert_array_equal(session.run(None, {"x0": spoilt(x, place, value)})[0] == clean, unmoved)
