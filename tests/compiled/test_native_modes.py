"""The less usual operators, types and attributes, in native code."""

import ml_dtypes
import numpy as np
import pytest

import onnxloom
from onnxloom.kernels.gguf_blocks import FORMATS
from support.draws import int64
from support.models import parse
from support.native import check_native, check_node, check_refused, is_native, normal

TRAINING = "ai.onnx.preview.training"


def integers(*shape, dtype=np.int32, low=-9, high=10):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64])
def test_shifts_by_any_amount(dtype, direction):
    x, amounts = integers(4, 1, dtype=dtype), np.arange(-2, 70).astype(dtype)
    check_node("BitShift", x, amounts, direction=direction, opset=28, peer=False)


@pytest.mark.parametrize(("base", "exponent"), [("i4", "i4"), ("i8", "u1"), ("i4", "f4"), ("i8", "f8"), ("f4", "i8")])
def test_powers_of_mixed_types(base, exponent):
    x = np.array([[-3], [-1], [1], [2], [10]], base)
    check_node("Pow", x, np.arange(0 if exponent == "u1" else -2, 10).astype(exponent), peer=False, rtol=1e-7, atol=0)


@pytest.mark.parametrize("to", [10, 16])
def test_a_cast_to_16_bits_rounds_once(to):
    ties = 1 + np.arange(1, 64) * 2.0**-11
    x = np.concatenate([ties, ties + 1e-12, -ties + 1e-12, [1e300, -1e-300, np.inf, np.nan]])
    check_node("Cast", x, to=to, peer=False, rtol=0, atol=0)


def test_a_cast_to_the_highest_integers():
    check_node("Cast", np.array([0, 1.5, 2.0**63, 2.0**64 - 2048]), to=13)


@pytest.mark.parametrize(("dtype", "to"), [("f4", 6), ("i8", 11), ("u2", 10), ("?", 2)])
def test_the_same_bits_as_another_type(dtype, to):
    check_node("BitCast", integers(19, dtype=dtype, low=0), to=to, opset=26, peer=False, rtol=0, atol=0)


@pytest.mark.parametrize(("alpha", "beta"), [(2.0, -3.0), (0.5, 1.0)])
def test_gemm_on_integers(alpha, beta):
    check_node(
        "Gemm", integers(2, 3, 4), integers(5, 4), integers(5), alpha=alpha, beta=beta, transB=1, opset=29, peer=False
    )


EQUATIONS = {
    "...ii->...i": [(2, 3, 3)],
    "ba,aC": [(2, 3), (3, 4)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "ij,jk,kl,l->i": [(2, 3), (3, 4), (4, 5), (5,)],
    "ab,cd->": [(2, 3), (4, 5)],
    "...i,i->": [(2, 4, 3), (3,)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation):
    operands = (normal(*shape) for shape in EQUATIONS[equation])
    check_node(
        "Einsum", *operands, equation=equation, open_sizes=True, peer=equation in ("...ii->...i", "ij,jk,kl,l->i")
    )


def test_determinants_of_any_size():
    model = parse("g (double[B, N, N] x) => (y) { y = Det(x) }")
    singular, tilted = normal(1, 12, 12, dtype=np.float64), np.eye(20)[None, ::-1]
    singular[0, :, 4] = 0
    matrices = [normal(3, size, size, dtype=np.float64) for size in (0, 1, 2, 7, 8, 9, 16, 17, 42)]
    check_native(model, *({"x": x} for x in (*matrices, singular, tilted)), rtol=1e-11, atol=0)


@pytest.mark.parametrize("size", [1, 2, 3, 10])
def test_determinants_of_a_fixed_size(size):
    check_node("Det", normal(2, 5, size, size))


@pytest.mark.parametrize("opset", [11, 13])
def test_hardmax_takes_the_first_of_equals(opset):
    check_node("Hardmax", np.float32(integers(3, 5, 4, low=0, high=3)), axis=1, opset=opset, open_sizes=True)


def test_an_eye():
    check_node("EyeLike", normal(3, 5), k=1, dtype=7, open_sizes=True)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_blocks_of_pixels(mode):
    check_node("DepthToSpace", normal(2, 12, 3, 5), blocksize=2, mode=mode, opset=11, open_sizes=True)
    check_node("SpaceToDepth", normal(2, 3, 4, 6), blocksize=2, mode=mode, opset=28, open_sizes=True, peer=False)


def test_a_running_logarithm_of_sums():
    x = normal(3, 20) * 50
    x[0, :2], x[1, 5:7] = -np.inf, np.inf
    for axis in (0, 1):
        check_node("LogCumSumExp", x, axis=axis, opset=29, open_sizes=True, peer=False)


@pytest.mark.parametrize("name", ["Mean", "L2", "LogSumExp"])
def test_reductions_of_integers(name):
    check_node(f"Reduce{name}", integers(3, 7), int64([1]), constants=[1], peer=name != "LogSumExp")


@pytest.mark.parametrize("bias", [1.5, 2.0])
def test_shrinking_integers(bias):
    check_node("Shrink", integers(30), bias=bias, lambd=1.5)


def test_a_scattered_mean_of_integers_is_rounded_down():
    inputs = integers(5, 3), int64([[0], [3], [0], [0]]), integers(4, 3)
    check_node("ScatterND", *inputs, reduction="mean", opset=29, peer=False)


def test_a_scatter_in_each_turn_of_a_scan():
    model = parse(
        """g (float[T, 4] x, int64[T, 2] places) => (y) { y = Scan(x, places) <num_scan_inputs = 2, body = b (row, at)
            => (z) { z = ScatterElements <reduction = "add"> (row, at, two) }> }""",
        two=np.float32([1, 2]),
    )
    check_native(model, {"x": normal(3, 4), "places": int64([[0, 0], [3, 1], [-1, 2]])})


@pytest.mark.parametrize(("opset", "n_outputs", "mode"), [(15, 3, {"training_mode": 1}), (9, 5, {})])
def test_batch_normalization_in_training(opset, n_outputs, mode):
    inputs = normal(4, 3, 5), *(np.abs(normal(3, seed=seed)) for seed in range(4))
    check_node("BatchNormalization", *inputs, opset=opset, n_outputs=n_outputs, open_sizes=True, peer=opset > 9, **mode)


@pytest.mark.parametrize("turn", [0, 3])
@pytest.mark.parametrize(
    ("name", "kinds", "settings"),
    [
        ("Adam", 4, {"norm_coefficient_post": 0.1}),
        ("Adagrad", 3, {"decay_factor": 0.1}),
        ("Momentum", 3, {"alpha": 0.9, "beta": 0.5, "mode": "nesterov"}),
    ],
)
def test_optimizers(name, kinds, settings, turn):
    tensors = [np.abs(normal(size, seed=kind)) for kind in range(kinds) for size in (3, 20)]
    options = {"domain": TRAINING, "opset": 1, "n_outputs": 2 * (kinds - 1), "norm_coefficient": 0.01, **settings}
    check_node(name, np.float32(0.1), int64(turn), *tensors, peer=False, **options)


@pytest.mark.parametrize(("name", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrence_that_gives_only_its_last_state(name, gates):
    weights = {"w": normal(1, 2 * gates, 3), "r": normal(1, 2 * gates, 2)}
    model = parse(f'g (float[T, B, 3] x) => (h) {{ "", h = {name} <hidden_size = 2> (x, w, r) }}', **weights)
    check_native(model, {"x": normal(4, 2, 3)})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("length", "axis"), [(12, 1), (10, 1), (10, 0)])
def test_quantizing_in_blocks(length, axis, dtype):
    x, scale, zero = normal(5, length, dtype=dtype), np.abs(normal(5, 3, dtype=dtype)) / 50, integers(5, 3, dtype="i1")
    x, scale, zero = (np.ascontiguousarray(value if axis else value.T) for value in (x, scale, zero))
    options = {"axis": axis, "block_size": 4, "open_sizes": length == 10, "peer": dtype == np.float32}
    check_node("QuantizeLinear", x, scale, zero, **options)
    check_node("DequantizeLinear", (x * 30).astype(np.int8), scale, zero, **options)


def test_dequantizing_narrow_constants():
    for dtype in (ml_dtypes.int4, ml_dtypes.float8_e4m3fn):
        check_node(
            "DequantizeLinear", integers(3, 4, low=-8, high=8).astype(dtype), normal(4), constants=[0], peer=False
        )


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_hashes_of_numbers(dtype):
    check_node("MurmurHash3", integers(20, dtype=dtype), domain="com.microsoft", opset=1, seed=7)


def test_an_optional_that_holds_a_tensor():
    model = parse(
        "g (float[N] x) => (y, has) { o = Optional(x) y = OptionalGetElement(o) has = OptionalHasElement(o) }"
    )
    check_native(model, {"x": normal(3)})


def test_broadcasting_from_an_axis_before_opset_7():
    check_node("Sub", normal(2, 3, 4), normal(3), broadcast=1, axis=1, opset=6, peer=False)


def test_dropout_in_training_and_out_of_it():
    session = onnxloom.InferenceSession(parse("g (float[N] x, float r, bool t) => (y, m) { y, m = Dropout(x, r, t) }"))
    feeds = {"x": normal(100_000), "r": np.array(0.25, np.float32), "t": np.array(True)}
    y, kept = session.run(None, feeds)
    assert is_native(session, feeds) and abs(kept.mean() - 0.75) < 0.01
    np.testing.assert_allclose(y, feeds["x"] * kept / 0.75, 1e-6)
    y, kept = session.run(None, feeds | {"t": np.array(False)})
    assert kept.all() and (y == feeds["x"]).all()
    check_refused("Dropout", normal(3), np.float32(1), np.array(True))


def test_multinomial_draws_by_each_row_s_chances():
    session = onnxloom.InferenceSession(
        parse("g (float[B, C] x) => (y) { y = Multinomial <sample_size = 100000> (x) }")
    )
    chances = np.array([[0, 0.2, 0, 0.8, 0], [0.5, 0.1, 0.1, 0, 0.3]], np.float32)
    with np.errstate(divide="ignore"):
        feeds = {"x": np.log(chances) + 500}
    shares = np.array([np.bincount(row, minlength=5) for row in session.run(None, feeds)[0]]) / 100_000
    assert is_native(session, feeds) and np.abs(shares - chances).max() < 0.01 and not shares[chances == 0].any()
    check_refused("Multinomial", np.float32([[0, np.nan]]))


@pytest.mark.parametrize("dtype", [10, 16])
def test_draws_of_16_bits(dtype):
    uniform = f"RandomUniform <shape = [20000], dtype = {dtype}, low = 1.0, high = 2.0> ()"
    model = parse(f"g () => (u, n, b) {{ u = {uniform} n = RandomNormalLike(u) h = Sub(u, u) b = Bernoulli(h) }}", 22)
    session = onnxloom.InferenceSession(model)
    uniforms, normals, never = (np.float32(drawn) for drawn in session.run(None, {}))
    assert is_native(session, {}) and not never.any()
    assert 1 <= uniforms.min() < 1.01 and 1.99 < uniforms.max() < 2 and abs(normals.std() - 1) < 0.05


def test_stored_parameters_beside_open_sizes():
    check_node("PRelu", normal(2, 3, 4), normal(3, 1), constants=[1], open_sizes=True)
    check_node("LayerNormalization", normal(2, 5), normal(5), normal(5), constants=[1, 2], open_sizes=True)
    check_node("Tile", normal(*[2] * 7), int64([1, 2, 1, 1, 1, 3, 1]), constants=[1])


@pytest.mark.parametrize("metric", ["cosine", "correlation", "canberra", "braycurtis", "hamming"])
def test_distances_that_are_ratios(metric):
    a, b = np.float32(integers(6, 5, low=-1, high=3)), np.float32(integers(7, 5, low=-1, high=3))
    check_node("CDist", a, b, metric=metric, domain="com.microsoft", opset=1, open_sizes=True, peer=False)


def test_features_that_are_cut_filled_up_and_imputed():
    options = {"domain": "ai.onnx.ml", "opset": 1, "open_sizes": True}
    check_node("FeatureVectorizer", normal(4, 2), normal(4, 2, 3), inputdimensions=[3, 5], **options)
    check_node("Imputer", integers(4, 3), imputed_value_floats=[7.0], replaced_value_float=2.0, peer=False, **options)


@pytest.mark.parametrize(("bits", "constants"), [(4, ()), (2, (1, 2, 3, 4))])
def test_packed_weights_that_are_fed_or_out_of_order(bits, constants):
    packed, zeros = (integers(*shape, dtype="u1", high=256) for shape in ((5, 3, 2 * bits), (5, -(-3 * bits // 8))))
    inputs = normal(2, 40), packed, normal(15), zeros, integers(40, low=0, high=3), normal(5)
    options = {"K": 40, "N": 5, "bits": bits, "block_size": 16, "domain": "com.microsoft", "opset": 1}
    check_node("MatMulNBits", *inputs, constants=constants, peer=False, **options)


@pytest.mark.elsewhere
@pytest.mark.parametrize("target", ["linux-avx512", "linux-neon", "windows-baseline"])
def test_other_targets_have_code_for_the_functions_and_routines(target, tmp_path):
    model = parse(
        """g (float[N, 12, 12] x, int64[1] k) => (a, b, c, d) {
            sine = Sin(x) tangent = Tan(x) power = Pow(sine, tangent) a = Mod <fmod = 1> (power, x)
            b = Det(x)
            c, places = TopK(x, k)
            signal = Unsqueeze(x, last) d = DFT(signal)
        }""",
        last=[-1],
    )
    assert onnxloom.compile(model, tmp_path, target=target)[0].stat().st_size > 10_000


@pytest.mark.parametrize("name", [name for name, layout in FORMATS.items() if layout.fields.names != ("data",)])
def test_packed_blocks_that_are_fed(name):
    data, shape = integers(6 * FORMATS[name].size, dtype="u1", high=256), [2, 3 * FORMATS[name].elements]
    check_node("DequantizePacked", data, format=name, shape=shape, opset=29, peer=False, rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "length"), [("IDF", 1), ("TFIDF", 1), ("TF", 3)])
def test_n_grams_that_share_a_column_or_are_all_too_short(mode, length):
    pool = {"pool_int64s": [1, 2, 3, 1, 2], "ngram_counts": [0, 3], "ngram_indexes": [0, 2, 0, 2]}
    lengths = {"min_gram_length": length, "max_gram_length": 3, "max_skip_count": 0}
    tokens = integers(4, 9, low=0, high=4)
    check_node("TfIdfVectorizer", tokens, mode=mode, weights=[1.0, 2.0, 4.0, 8.0], peer=False, **pool, **lengths)


def test_a_modifier_of_attention_that_reads_an_outer_value():
    model = parse("""g (float[B, 4, T, 6] q, float[B, 2, S, 6] k, float[T, S] bias) => (y) {
        y = ai.onnx.preview.FlexAttention <score_mod = m (s) => (t) { t = Add(s, bias) }> (q, k, k) }""")
    model.opset_import.add(domain="ai.onnx.preview", version=1)
    check_native(model, {"q": normal(2, 4, 3, 6), "k": normal(2, 2, 5, 6), "bias": normal(3, 5)})
