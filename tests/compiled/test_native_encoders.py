"""Categories looked up in native code."""

import numpy as np
import pytest

import onnxloom
from support.models import assert_same, run, single_node
from support.native import check_native

ML = "ai.onnx.ml"
KEYS = ["a", "", "déjà", "a\0b", "a", "日本"]
TEXT_ENCODERS = [
    ("LabelEncoder", 1, {"classes_strings": KEYS}),
    ("LabelEncoder", 2, {"keys_strings": KEYS, "values_floats": [0.5, 1, 2, 3, 4, 5], "default_float": -7.0}),
    ("LabelEncoder", 4, {"keys_strings": KEYS, "values_strings": list("uvwxyz")}),
    ("CategoryMapper", 1, {"cats_strings": KEYS, "cats_int64s": [9, 8, 7, 6, 5, 4]}),
    ("OneHotEncoder", 1, {"cats_strings": KEYS[1:]}),
]
LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def many_texts():
    return np.random.default_rng(0).choice(np.array([*KEYS, "b", "a\0"], object), (200, 3))


@pytest.mark.parametrize(("operator", "version", "attributes"), TEXT_ENCODERS)
def test_many_strings_in_any_layout(operator, version, attributes):
    x = many_texts()
    model, feeds = single_node(operator, [x], version, ML, **attributes)
    session, (name,) = onnxloom.InferenceSession(model), feeds
    for fed in (x, x, x[::-1], x[::-1], np.asfortranarray(x), np.broadcast_to(x[:1], x.shape)):
        assert_same(session.run(None, {name: fed}), run(model, {name: fed}), 0, 0)


@pytest.mark.parametrize("stranger", [None, 1.5, ["a"]])
def test_an_element_that_is_no_text_is_refused_after_good_runs(stranger):
    model, feeds = single_node("LabelEncoder", [many_texts()], 1, ML, classes_strings=KEYS)
    session, (x,) = onnxloom.InferenceSession(model), feeds.values()
    session.run(None, feeds)
    x[-1, -1] = stranger
    with pytest.raises(onnxloom.FeedError, match="element 599"):
        session.run(None, feeds)


def test_bytes_are_still_decoded_after_good_runs():
    model, feeds = single_node("LabelEncoder", [many_texts()], 1, ML, classes_strings=KEYS)
    session, (x,) = onnxloom.InferenceSession(model), feeds.values()
    session.run(None, feeds)
    x[-1, -1] = "déjà".encode()
    assert session.run(None, feeds)[0][-1, -1] == 2


@pytest.mark.parametrize("keys", [[3], [-2, 7, 0, 7], list(range(5, 900, 3)), [LOWEST, LOWEST + 2], [HIGHEST]])
@pytest.mark.parametrize("kind", ["float", "int64"])
def test_integer_keys_that_lie_close_together(keys, kind):
    values = np.arange(1, len(keys) + 1, dtype=kind).tolist()
    x = np.array([*keys, *range(-4, 12), LOWEST, LOWEST + 1, HIGHEST - 1, HIGHEST])
    check_native(*single_node("LabelEncoder", [x], 2, ML, keys_int64s=keys, **{f"values_{kind}s": values}), atol=0)


def test_integer_keys_that_lie_far_apart():
    keys = [0, HIGHEST, LOWEST, 0, *range(10, 10**9, 10**7)]
    x, values = np.array([*keys, 5, -1, LOWEST + 1, 11]), list(range(len(keys)))
    check_native(*single_node("LabelEncoder", [x], 2, ML, keys_int64s=keys, values_int64s=values))


@pytest.mark.parametrize("keys", [[0.5], [np.nan], [3.0, np.nan, -0.0, np.inf, 3.0, -1e30, np.nan]])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_keys(keys, dtype):
    x = np.array([*keys, 0, 0.5, np.nan, -np.inf, np.inf, 2.9999], dtype)
    check_native(*single_node("LabelEncoder", [x], 2, ML, keys_floats=keys, values_int64s=list(range(len(keys)))))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_one_hot_numbers_with_repeats_and_an_unknown_category(dtype):
    x = np.array([[4, -9], [7, 4]], dtype)
    model, feeds = single_node("OneHotEncoder", [x], 1, ML, cats_int64s=[4, 7, 4, -9], zeros=0)
    session = check_native(model, feeds)
    with pytest.raises(onnxloom.RunError, match="is unknown"):
        session.run(None, {"x0": x + 1})
