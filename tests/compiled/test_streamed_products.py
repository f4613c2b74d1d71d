"""One query reads a decoder's keys and values in several streams, once for all the heads that share them."""

import numpy as np
import pytest

import onnxloom
from support.models import assert_same, parse
from support.native import normal


def attention(heads, key_heads, size, element="float"):
    keys = f"{element}[B, {key_heads}, T, {size}]"
    return parse(f"g ({element}[B, {heads}, S, {size}] q, {keys} k, {keys} v) => (y) {{ y = Attention(q, k, v) }}", 24)


def check(heads, key_heads, size, lengths, dtype=np.float32, tolerance=2e-5):
    model = attention(heads, key_heads, size, {np.float32: "float", np.float16: "float16"}[dtype])
    compiled, plain = onnxloom.InferenceSession(model), onnxloom.InferenceSession(model, engine="numpy")
    for length in lengths:
        for queries in (1, 2):
            feeds = {name: normal(2, key_heads, length, size, dtype=dtype, seed=ord(name)) for name in "kv"}
            feeds["q"] = normal(2, heads, queries, size, dtype=dtype)
            assert_same(compiled.run(None, feeds), plain.run(None, feeds), tolerance, tolerance)


def test_on_every_level(level):
    check(3, 1, 20, [1, 3, 70])


@pytest.mark.parametrize(("heads", "key_heads", "size"), [(2, 2, 80), (14, 2, 64), (17, 1, 8)])
def test_any_group_of_heads_and_any_length(heads, key_heads, size):
    check(heads, key_heads, size, [2, 5, 32, 33, 1027])


def test_a_cache_of_float16():
    check(4, 2, 24, [7, 130], np.float16, 2e-3)


def test_both_products_are_streamed():
    assert onnxloom.to_text(attention(9, 3, 64), stage="schedule").count("read in 4 streams") == 2


def test_threads_change_no_bit():
    model = parse("g (float[3, S, 64] q, float[T, 64] k) => (y) { t = Transpose(k) y = MatMul(q, t) }")
    feeds = {"q": normal(3, 1, 64), "k": normal(20_001, 64)}
    one, two = (onnxloom.InferenceSession(model, threads=threads).run(None, feeds) for threads in (1, 2))
    assert_same(one, two, 0, 0)
    assert_same(one, [feeds["q"] @ feeds["k"].T], 2e-5, 2e-5)
