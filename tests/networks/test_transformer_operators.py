"""The operators that onnxruntime's transformer optimizer and model builder write."""

import numpy as np
import pytest

import onnxloom
from support.contrib import check_contrib, check_invalid, contrib_node, integers
from support.models import assert_same, parse, run, run_onnxruntime, single_node
from support.native import check_native, normal

MASKS = {
    "none": lambda total: None,
    "ends": lambda total: np.int32([total, 2, 0]),
    "keys": lambda total: integers(np.int32, 3, total, high=2),
    "pairs": lambda total: integers(np.int32, 3, 5, total, high=2),
}
# A row whose keys are all masked has scores near -10000, where float32 keeps three decimals.
MASKED = 2e-3


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("past", "unidirectional"), [(0, 0), (0, 1), (6, 1)])
def test_attention(mask, past, unidirectional):
    state = normal(2, 3, 2, past, 4) if past else None
    inputs = [normal(3, 5, 7), normal(7, 24) / 3, normal(24), MASKS[mask](5 + past), state]
    options = {"num_heads": 2, "unidirectional": unidirectional, "n_outputs": 2 if past else 1}
    check_contrib("Attention", inputs, free=0 if past else 2, atol=MASKED, constants=[1, 2], **options)


def test_attention_with_left_padding_a_bias_and_wider_values():
    mask, bias = np.int32([5, 4, 3, 0, 1, 2]), normal(1, 2, 5, 5)
    options = {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 10], "scale": 0.3, "mask_filter_value": -3.0}
    check_contrib("Attention", [normal(3, 5, 7), normal(7, 18), normal(18), mask, None, bias], free=0, **options)


@pytest.mark.parametrize("mask", MASKS)
def test_multi_head_attention(mask):
    inputs = [normal(3, 5, 8), normal(3, 7, 8), normal(3, 7, 12), normal(28), MASKS[mask](7), normal(3, 1, 5, 7)]
    check_contrib("MultiHeadAttention", inputs, free=1, atol=MASKED, constants=[3], num_heads=2)


@pytest.mark.parametrize(("length", "unidirectional"), [(1, 1), (5, 0), (5, 1)])
def test_multi_head_attention_with_a_past(length, unidirectional):
    inputs = [*(normal(3, length, 8, seed=seed) for seed in range(3)), None, None, None]
    inputs += [normal(3, 2, 6, 4, seed=seed) for seed in range(2)]
    check_contrib("MultiHeadAttention", inputs, free=1, n_outputs=3, num_heads=2, unidirectional=unidirectional)


@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (3, 5), (5, 2), (4, 4)])
@pytest.mark.parametrize("masked", [False, True])
def test_unidirectional_attention_to_another_number_of_keys(queries, keys, past, masked):
    mask = np.int32(np.arange(3 * (past + keys)).reshape(3, -1) % (past + keys) != 1) if masked else None
    inputs = [normal(3, queries, 8), *(normal(3, keys, 8, seed=seed) for seed in (1, 2)), None, mask, None]
    inputs += [normal(3, 2, past, 4, seed=seed) for seed in range(2) if past]
    check_contrib("MultiHeadAttention", inputs, free=1, n_outputs=3, num_heads=2, unidirectional=1)


def test_multi_head_attention_to_cached_keys():
    inputs = [normal(3, 5, 8), normal(3, 2, 7, 4), normal(3, 2, 7, 4, seed=1), normal(24)]
    check_contrib("MultiHeadAttention", inputs, free=1, num_heads=2, scale=0.7)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_shows_its_masked_scores(unidirectional):
    inputs = [*(normal(3, 5, 8, seed=seed) for seed in range(3)), None, np.int32([5, 2, 3]), normal(1, 2, 5, 5)]
    check_contrib("MultiHeadAttention", inputs, free=1, n_outputs=4, num_heads=2, unidirectional=unidirectional)


@pytest.mark.parametrize(("past", "size"), [(0, 0), (6, 4)])
def test_attention_with_rotary_embeddings(past, size):
    """onnxruntime has them on a GPU alone, so the answer is put together from its other operators."""
    x, weights, state = normal(3, 5, 7), normal(7, 48) / 3, normal(2, 3, 2, past, 8)
    angles = np.outer(np.arange(11), 10000 ** -np.linspace(0, 1, (size or 8) // 2, endpoint=False))
    options = {"num_heads": 2, "rotary_embedding_dim": size}
    tables = [np.array([past]), np.float32(np.cos(angles)), np.float32(np.sin(angles))]
    *turning, v = np.split(x @ weights, 3, 2)
    q, k = (run_onnxruntime(*contrib_node("RotaryEmbedding", [part, *tables], **options))[0] for part in turning)
    inputs = [q, k, v, None, None, None, *state]
    y, *present = run_onnxruntime(*contrib_node("MultiHeadAttention", inputs, n_outputs=3, num_heads=2))
    model, feeds = contrib_node("Attention", [x, weights, None, None, state], n_outputs=2, do_rotary=1, **options)
    assert_same(check_native(model, feeds).run(None, feeds), [y, np.stack(present)], 1e-4, 2e-5)


def decoder_step(lengths, new, cached, *others, packed=False):
    """Six query heads and two key heads, of 16 features."""
    batch, total = len(lengths), np.int32(max(lengths))
    fresh = [normal(batch, new, 16 * heads, seed=seed) for seed, heads in enumerate((6, 2, 2))]
    past = [None if cached is None else normal(batch, 2, cached, 16, seed=seed) for seed in range(2)]
    return [
        *([np.concatenate(fresh, 2), None, None] if packed else fresh),
        *past,
        np.int32(lengths) - 1,
        total,
        *others,
    ]


def check_decoder(lengths, new, cached, *others, packed=False, **options):
    def specified(results):
        """Neither the rows of padding nor the cache past a sequence's end."""
        y, *caches = results
        return [part for row, n in enumerate(lengths) for part in (y[row, :n], *(c[row, :, :n] for c in caches))]

    inputs = decoder_step(lengths, new, cached, *others, packed=packed)
    options |= {
        "num_heads": 6,
        "kv_num_heads": 2,
        "n_outputs": 3,
        "constants": [7, 8] if others else [],
    }
    check_contrib("GroupQueryAttention", inputs, free=1, select=specified, **options)


STEPS = {
    "prompt": ([5, 3], 5, 0),
    "prompt with no cache": ([5, 3], 5, None),
    "prompt into a buffer": ([5, 3], 5, 9),
    "token": ([8, 4], 1, 7),
    "token into a buffer": ([6, 4], 1, 9),
    "second prompt": ([7], 3, 4),
}


@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(step):
    check_decoder(*STEPS[step])
    angles = [normal(12, 8, seed=seed) for seed in range(2)]
    check_decoder(*STEPS[step], *angles, packed=True, do_rotary=1, local_window_size=3, softcap=2.0, scale=0.3)


@pytest.mark.parametrize("step", ["prompt", "token", "token into a buffer"])
def test_group_query_attention_with_positions_and_a_bias(step):
    lengths, new, cached = STEPS[step]
    angles, positions = [normal(12, 8, seed=seed) for seed in range(2)], np.arange(new) + np.array([[2], [4]])
    bias = normal(2, 6, new, max(lengths))
    check_decoder(lengths, new, cached, *angles, positions, bias, do_rotary=1, rotary_interleaved=1)


def test_a_step_with_no_token_keeps_the_cache():
    text = """g (float[B, S, 32] x, float[B, 2, P, 16] past, int32[B] last, int32 total) => (y, keys, values) {
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2>
            (x, x, x, past, past, last, total)
    }"""
    feeds = {
        "x": normal(2, 0, 32),
        "past": normal(2, 2, 5, 16),
        "last": np.int32([4, 1]),
        "total": np.array(5, np.int32),
    }
    assert_same(check_native(parse(text), feeds).run(["keys"], feeds), [feeds["past"]])


def test_group_query_attention_in_both_directions():
    check_decoder(*STEPS["prompt"], causal=0)


@pytest.mark.parametrize("step", ["prompt", "token into a buffer"])
def test_group_query_attention_with_sinks(step):
    angles = [normal(12, 8, seed=seed) for seed in range(2)]
    sinks = np.float32([0, 1, -2, 3, 100, -100])
    check_decoder(*STEPS[step], *angles, None, None, sinks, do_rotary=1, local_window_size=3)
    check_decoder(*STEPS[step], smooth_softmax=1)


@pytest.mark.parametrize("free", [1, 2], ids=["declared empty", "empty in this run"])
@pytest.mark.parametrize(("lengths", "new", "cached"), [([5, 3], 5, 5), ([8, 4], 1, 9), ([7], 3, 7)])
def test_a_layer_that_shares_a_cache_has_no_keys_of_its_own(lengths, new, cached, free):
    inputs = decoder_step(lengths, new, cached, normal(12, 8), normal(12, 8, seed=1))
    inputs[1] = inputs[2] = normal(len(lengths), 0, 32)
    options = {"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 4, "constants": [7, 8]}

    def specified(results):
        return [results[0][row, :length] for row, length in enumerate(lengths)]

    check_contrib("GroupQueryAttention", inputs, free=free, select=specified, **options)


@pytest.mark.parametrize("capacity", [3, 5])
@pytest.mark.parametrize(("lengths", "new"), [([9], 9), ([11, 6, 2], 1), ([11], 4)])
def test_a_cache_that_holds_only_its_window(lengths, new, capacity):
    def specified(results):
        y, *caches = results
        held = [n if n <= capacity else 3 + (n - capacity - 1) % (capacity - 2) for n in lengths]
        return [
            part for row, n in enumerate(lengths) for part in (y[row, :n], *(c[row, :, : held[row]] for c in caches))
        ]

    bias = normal(1, 6, new, max(lengths)) if capacity == 5 else None
    inputs = decoder_step(lengths, new, capacity, normal(12, 8), normal(12, 8, seed=1), None, bias)
    options = {"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3, "sliding_window_cache": 1}
    check_contrib("GroupQueryAttention", inputs, free=1, select=specified, n_outputs=3, constants=[7, 8], **options)


@pytest.mark.parametrize(
    ("others", "options", "named"),
    [
        ([], {"sliding_window_cache": 1}, "needs a local_window_size"),
        ([], {"sliding_window_cache": 1, "local_window_size": 5}, "4 tokens is smaller"),
        ([*[None] * 4, normal(5)], {}, "head_sink"),
    ],
)
def test_bad_settings_of_group_query_attention_are_refused(others, options, named):
    check_invalid(
        "GroupQueryAttention", decoder_step([5], 1, 4, *others), named, num_heads=6, kv_num_heads=2, **options
    )


def test_a_sequence_longer_than_its_cache_is_refused(engine):
    with pytest.raises(onnxloom.RunError, match="GroupQueryAttention"):
        run(*contrib_node("GroupQueryAttention", decoder_step([9], 1, 4), num_heads=6, kv_num_heads=2), engine)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.array([2]), integers(np.int64, 3, 5, high=9)], ids=["first", "each"])
@pytest.mark.parametrize(
    ("shape", "half", "options"),
    [
        ((3, 5, 16), 4, {}),
        ((3, 2, 5, 8), 4, {}),
        *(((3, 5, 16), half, {"num_heads": 2, "rotary_embedding_dim": 4}) for half in (2, 4)),
    ],
)
def test_rotary_embedding(shape, half, options, positions, interleaved):
    inputs = [normal(*shape), positions, normal(9, half), normal(9, half, seed=1)]
    check_contrib("RotaryEmbedding", inputs, constants=[2, 3], interleaved=interleaved, **options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 5, 32), {"num_heads": 2, "mrope_section": [2, 3, 3]}),
        ((2, 4, 5, 16), {"mrope_section": [5, 2, 1], "mrope_layout": 1, "interleaved": 1, "scale": 1.5}),
        ((2, 5, 64), {"num_heads": 2, "mrope_section": [1, 3, 4], "mrope_layout": 1, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding_along_three_axes(shape, options):
    inputs = [normal(*shape), integers(np.int64, 3, 2, 5, high=9), normal(9, 8), normal(9, 8, seed=1)]
    check_contrib("MRotaryEmbedding", inputs, free=0, constants=[2, 3], **options)


@pytest.mark.parametrize(
    ("place", "options", "named"),
    [
        (0, {"mrope_section": [1, 1, 1]}, "add up"),
        (0, {"mrope_section": [2, 2]}, "three numbers"),
        (0, {"mrope_section": [2, 1, 1], "mrope_layout": 2}, "mrope_layout"),
        (-1, {"mrope_section": [2, 1, 1]}, "Gather"),
    ],
)
def test_a_bad_rotary_embedding_along_three_axes_is_refused(place, options, named):
    inputs = [normal(1, 2, 8), np.full((3, 1, 2), place), normal(9, 4), normal(9, 4)]
    check_invalid("MRotaryEmbedding", inputs, named, num_heads=1, **options)


def sparse_step(lengths, new):
    """Two layouts of four blocks of 16 tokens, and a cache for them all."""
    rows = np.int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
    columns = np.int32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])
    *tensors, last, total = decoder_step(lengths, new, 64)
    return [*tensors, rows, columns, total, last + 1, normal(64, 8), normal(64, 8, seed=1)]


@pytest.mark.parametrize(
    ("lengths", "new", "options"),
    [([55, 55], 55, {"do_rotary": 1, "rotary_interleaved": 1}), ([35], 1, {"do_rotary": 1, "scale": 0.3})],
)
def test_sparse_attention(lengths, new, options):
    def specified(results):
        y, *caches = results
        return [y, *(cache[row, :, :length] for cache in caches for row, length in enumerate(lengths))]

    options = {"num_heads": 6, "kv_num_heads": 2, "sparse_block_size": 16, "n_outputs": 3, **options}
    check_contrib("SparseAttention", sparse_step(lengths, new), free=0, select=specified, constants=[5, 6], **options)


def test_each_sequence_of_sparse_attention_has_its_own_length(engine):
    """onnxruntime gives the shorter sequence of a batch another answer than it has alone."""
    inputs, options = sparse_step([60, 35], 1), {"num_heads": 6, "kv_num_heads": 2, "sparse_block_size": 16}
    alone = [*(x[1:] for x in inputs[:5]), *inputs[5:7], np.int32(35), np.int32([35])]
    got, want = (run(*contrib_node("SparseAttention", x, n_outputs=3, **options), engine) for x in (inputs, alone))
    assert_same([x[1:] for x in got], want, 1e-4, 2e-5)


@pytest.mark.parametrize(("length", "size", "named"), [(65, 16, "Gather"), (60, 8, "Gather"), (60, 0, "block_size")])
def test_sparse_attention_past_its_cache_or_its_layout_is_refused(length, size, named):
    options = {"num_heads": 6, "kv_num_heads": 2, "sparse_block_size": size, "n_outputs": 3}
    check_invalid("SparseAttention", sparse_step([length], 1), named, **options)


@pytest.mark.parametrize("full", [False, True])
def test_embeddings(full):
    ids, kinds, positions = (integers(np.int32, 3, 5, high=high) for high in (11, 2, 6))
    inputs = [ids, kinds, normal(11, 8), normal(6, 8), normal(2, 8), normal(8), normal(8, seed=1)]
    inputs += [np.tri(3, 5, 1, np.int32), positions]
    if not full:
        inputs[1] = inputs[4] = inputs[7] = inputs[8] = None
    check_contrib("EmbedLayerNormalization", inputs, n_outputs=3, constants=[2, 3, 5, 6], epsilon=0.01)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "named"),
    [
        ("Attention", [normal(1, 2, 4), normal(4, 12), *[None] * 4, np.int32(0)], {}, "past_sequence_length"),
        ("GroupQueryAttention", decoder_step([3], 3, 0, *[None] * 5, normal(1)), {"kv_num_heads": 2}, "k_scale"),
        ("RotaryEmbedding", [normal(1, 2, 4), [0], normal(3, 2), normal(3, 2)], {"scale": 2.0}, "scale"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_at_load(op_type, inputs, options, named):
    with pytest.raises(onnxloom.ModelError, match=f"{named}.*not supported"):
        onnxloom.InferenceSession(contrib_node(op_type, inputs, num_heads=2, **options)[0])


@pytest.mark.parametrize("key_heads", [1, 2, 6])
@pytest.mark.parametrize("mask", [None, normal(6, 5, 9), normal(3, 1, 5, 7) > 0.8], ids=["none", "bias", "short"])
def test_the_standard_attention_is_native(key_heads, mask):
    keys = [normal(3, key_heads, length, 8, seed=seed) for seed, length in enumerate((5, 5, 4, 4))]
    inputs = [normal(3, 6, 5, 8), *keys[:2], mask, *keys[2:]]
    check_native(*single_node("Attention", inputs, 24, n_outputs=4, is_causal=1, qk_matmul_output_mode=3))
