"""A decoder's attention as exporters spell it out, with a mask that the model computes."""

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.formulas import SKIPPED, index_value
from onnxloom.compiler.lowering import masked_attention
from onnxloom.dims import symbols_of
from support.models import assert_same, parse
from support.native import check_native, kernels_of, normal

pytestmark = [pytest.mark.filterwarnings("ignore:invalid value"), pytest.mark.filterwarnings("ignore:overflow")]
LOWEST = np.finfo(np.float32).min
GUARD = "bad = IsNaN(p) weights = Where(bad, nothing, p)"
JOINED = "keys = Concat<axis=2>(past, k) values = Concat<axis=2>(past, v)"
SCALED = "scaled = Div(raw, four)"
CAPPED = "small = Div(raw, four) ratio = Div(small, four) bent = Tanh(ratio) scaled = Mul(bent, four)"
CAUSAL = """first = Shape<start=2, end=3>(past) start = Squeeze(first) count = Shape<start=2, end=3>(keys)
    end = Squeeze(count) rows = Range(start, end, unit) places = Range(zero, end, unit) row = Unsqueeze(rows, one)
    causal = LessOrEqual(places, row) seen = And(causal, flags) mask = Where(seen, nothing, hiding)"""


def decoder(masking, mask_input, weights, hiding=-np.inf, scaling=SCALED, caching=JOINED):
    """Two heads share each key and value."""
    repeated = "@5 = Unsqueeze(@s, two) @e = Expand(@5, twice) @r = Reshape(@e, heads)"
    text = f"""g (float[B, 4, Q, 16] q, float[B, 2, Q, 16] k, float[B, 2, Q, 16] v, float[B, 2, P, 16] past,
        {mask_input}) => (y) {{
        {caching} {repeated.replace("@", "key")} {repeated.replace("@", "value")} {masking}
        t = Transpose<perm=[0, 1, 3, 2]>(keyr) raw = MatMul(q, t) {scaling} logits = Add(scaled, mask)
        p = Softmax<axis=-1>(logits) {weights} y = MatMul(weights, valuer)
    }}"""
    numbers = {"nothing": np.float32(0), "hiding": np.float32(hiding), "four": np.float32(4)}
    sizes = {"zero": 0, "unit": 1, "one": [1], "two": [2], "twice": [1, 1, 2, 1, 1], "heads": [0, 4, -1, 16]}
    return parse(text, **numbers, **sizes)


def tokens(count, n_past, batch=1):
    shapes = {"q": (4, count), "k": (2, count), "v": (2, count), "past": (2, n_past)}
    return {name: normal(batch, *shape, 16, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def count_skipping_calls(program):
    (attention,) = (kernel for kernel in kernels_of(program) if kernel.strips)
    return sum(any(SKIPPED in symbols_of(size) for size in call.loops[0].sizes) for call in attention.strips.calls)


@pytest.mark.parametrize(
    ("weights", "hiding", "scaling"), [(GUARD, -np.inf, SCALED), ("weights = Cast<to=1>(p)", LOWEST, CAPPED)]
)
def test_keys_ahead_are_skipped_only_where_that_changes_no_answer(compilations, weights, hiding, scaling):
    model = decoder(CAUSAL, "bool[B, 1, 1, T] flags", weights, hiding, scaling)

    def feeds(count, n_past, padding=0, **spoilt):
        made = tokens(count, n_past, batch=2) | {"flags": np.ones((2, 1, 1, n_past + count), bool)}
        made["flags"][1, ..., :padding] = False
        for name, number in spoilt.items():
            made[name][1, 1, -1, 3] = number
        return made

    unusual = [feeds(200, 0, **{name: number}) for name in "qkv" for number in (np.nan, -np.inf)]
    check_native(model, feeds(300, 70), feeds(1, 70), feeds(5, 0), feeds(200, 0, padding=9), *unusual)
    assert count_skipping_calls(compilations[0]) >= 4
    assert not any(kernel.nodes[-1].is_op("LessOrEqual", "And", "Where") for kernel in kernels_of(compilations[0]))


def test_grouped_heads_skip_the_keys_ahead_without_a_past(compilations):
    model = decoder(CAUSAL, "bool[B, 1, 1, T] flags", GUARD, caching="keys = Identity(k) values = Identity(v)")
    check_native(model, tokens(300, 0, batch=2) | {"flags": np.ones((2, 1, 1, 300), bool)})
    assert count_skipping_calls(compilations[0]) >= 4


def test_a_mask_that_is_fed_may_show_any_key():
    model, causal = decoder("", "float[1, 1, Q, T] mask", GUARD), np.triu(np.full((200, 230), -np.inf, np.float32), 31)
    masks = [causal.copy() for _ in range(3)]
    masks[1][0, -1], masks[2][3, 200] = 0, np.nan
    all_feeds = [tokens(200, 30) | {"mask": mask[None, None]} for mask in (*masks, np.maximum(causal, -3))]
    session = check_native(model, *all_feeds)
    shared = onnxloom.InferenceSession(model, threads=3)
    assert_same(shared.run(None, all_feeds[0]), session.run(None, all_feeds[0]), 0, 0)


def test_a_mask_of_another_rank_is_added_as_it_is():
    mask = normal(3, 5)
    mask[1] = -np.inf
    check_native(decoder("", "float[Q, T] mask", GUARD), tokens(3, 2) | {"mask": mask})


def test_padding_after_a_text_leaves_the_keys_ahead_skipped(monkeypatch):
    """The run's diagonal is the number of past keys if it skips, and otherwise that of all the keys."""
    model = decoder(CAUSAL, "bool[B, 1, 1, T] flags", "weights = Identity(p)", LOWEST)

    def showing_diagonal(logits, diagonal, zero_nan):
        return logits.builder.compute(logits.shape, lambda _: index_value(diagonal).cast(logits.dtype))

    feeds = tokens(200, 3, batch=2) | {"flags": np.ones((2, 1, 1, 203), bool)}
    after, before = (feeds | {"flags": feeds["flags"].copy()} for _ in range(2))
    after["flags"][1, ..., 90:] = before["flags"][1, ..., :90] = False
    check_native(model, after, before)
    monkeypatch.setattr(masked_attention, "_weights", showing_diagonal)
    session, ones = onnxloom.InferenceSession(model), {name: np.ones_like(feeds[name]) for name in ("v", "past")}
    assert [session.run(None, own | ones)[0].max() / 203 for own in (after, before)] == [3, 203]


@pytest.mark.parametrize("key_heads", [2, 4])
def test_keys_are_not_copied_to_be_transposed_as_pytorch_does_it(compilations, key_heads):
    text = f"""g (float[B, 4, Q, 16] q, float[B, {key_heads}, Q, 16] k, float[B, {key_heads}, P, 16] past,
        float[1, 1, Q, T] mask) => (y) {{
        keys = Concat<axis=2>(past, k) single = Unsqueeze(keys, two) copies = Expand(single, times)
        repeated = Reshape(copies, heads)
        front = Shape<end=2>(repeated) count = Shape<start=2, end=3>(repeated) size = Shape<start=3>(repeated)
        flat_shape = Concat<axis=0>(rest, count, size) flat = Reshape(repeated, flat_shape)
        turned = Transpose<perm=[0, 2, 1]>(flat) shape = Concat<axis=0>(front, size, count) t = Reshape(turned, shape)
        scores = MatMul(q, t) masked = Add(scores, mask) weights = Softmax(masked) y = MatMul(weights, repeated)
    }}"""
    model = parse(text, two=[2], times=[1, 1, 4 // key_heads, 1, 1], heads=[0, 4, -1, 16], rest=[-1])

    def feeds(batch, count, n_past):
        sizes = {"q": (4, count), "k": (key_heads, count), "past": (key_heads, n_past)}
        mask = {"mask": normal(1, 1, count, n_past + count)}
        return {name: normal(batch, *shape, 16) for name, shape in sizes.items()} | mask

    check_native(model, feeds(2, 30, 5), feeds(3, 1, 40), feeds(1, 1, 0))
    (program,) = compilations
    assert not any(kernel.nodes[-1].is_op("Reshape") for kernel in kernels_of(program))
    # One query's scores fill whole vectors only along the keys.
    (attention,) = (kernel for kernel in kernels_of(program) if kernel.strips)
    written = {buffer for call in attention.strips.calls for buffer in call.written}
    assert {buffer.strides[-1] for buffer in written if buffer.strides and symbols_of(buffer.shape[-1])} == {1}
