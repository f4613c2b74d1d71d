"""Products whose rows are rounded: MatMulNBits with `accuracy_level=4`, and `matmul_precision="high"`."""

import ml_dtypes
import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.targets.levels import LEVELS
from onnxloom.compiler.targets.target import host_target
from support.models import assert_same, parse, run_onnxruntime
from support.native import is_native, normal

needs_int16 = pytest.mark.skipif(host_target().abilities.int16_dot_product is None, reason='"high" stays float32 here')


def sessions(model, precision="high", threads=1):
    compiled = onnxloom.InferenceSession(model, matmul_precision=precision, threads=threads)
    return compiled, onnxloom.InferenceSession(model, engine="numpy")


def answer(session, x):
    return session.run(None, {"x": x})[0]


def error(got, want, axis=None):
    got, want = got.astype(np.float64), want.astype(np.float64)
    return np.linalg.norm(got - want, axis=axis) / np.linalg.norm(want, axis=axis)


def assert_same_infinities(got, want):
    assert np.isinf(want).any()
    assert np.isnan(want).any()
    assert_same(*(np.where(np.isfinite(y), 0, y) for y in (got, want)), 0, 0)


def spoiled(rows):
    """One infinity, two that may cancel, one beside a huge number, and NaN."""
    rows = rows.copy()
    rows[0, 3] = np.inf
    rows[1, 4:6] = np.inf, -np.inf
    rows[-2, [0, -1]] = 3e30, -np.inf
    rows[-1, [2, 9]] = np.nan, np.inf
    return rows


def block_model(depth, columns, bits=4, block=32, zeros=None, accuracy=4, rows="N"):
    rng, blocks = np.random.default_rng([depth, bits]), -(-depth // block)
    constants = {
        "w": rng.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        "s": normal(columns * blocks) / 50,
    }
    if zeros == "packed":
        constants["z"] = rng.integers(0, 256, columns * -(-blocks * bits // 8), np.uint8)
    elif zeros == "float":
        constants["z"] = normal(columns * blocks) + 7
    attributes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}, accuracy_level = {accuracy}"
    node = f"y = com.microsoft.MatMulNBits <{attributes}> (x, {', '.join(constants)})"
    return parse(f"g (float[{rows}, {depth}] x) => (y) {{ {node} }}", **constants)


def rounded_to_int8(x, block):
    blocks = np.pad(x, [(0, 0), (0, -x.shape[1] % block)]).reshape(len(x), -1, block)
    peaks = np.abs(blocks).max(axis=2, keepdims=True)
    return (np.rint(blocks * (127 / peaks)) * peaks / 127).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize(
    ("depth", "columns", "bits", "block", "zeros"),
    [(200, 19, 4, 64, "packed"), (48, 16, 8, 16, None), (16, 16, 2, 16, "float")],
)
def test_blocks_of_int8_are_multiplied_exactly(level, depth, columns, bits, block, zeros):
    """One row at a time, since a portable tile is slow to compile."""
    compiled, plain = sessions(block_model(depth, columns, bits, block, zeros, rows=1), "highest")
    x = rounded_to_int8(normal(4, depth), block)
    x[2], x[3] = 1, 0

    def by_row(session, rows):
        return np.concatenate([answer(session, row[None]) for row in rows])

    # A level that has no quick product of bytes rounds to int16.
    assert error(by_row(compiled, x), by_row(plain, x)) < 5e-5
    with np.errstate(all="ignore"):
        assert_same_infinities(by_row(compiled, spoiled(x)), by_row(plain, spoiled(x)))


def test_the_largest_bytes_do_not_saturate(level):
    node = "y = com.microsoft.MatMulNBits <K = 128, N = 16, block_size = 128, accuracy_level = 4> (x, w, s)"
    model = parse(f"g (float[2, 128] x) => (y) {{ {node} }}", w=np.full((16, 1, 64), 255, "u1"), s=np.ones(16, "f4"))
    x = np.repeat(np.float32([[1], [-1]]), 128, axis=1)
    assert_same(answer(onnxloom.InferenceSession(model), x), x[:, :16] * 7 * 128, 1e-6, 0)


def test_int8_rows_cost_no_more_error_than_onnxruntimes():
    model, x = block_model(512, 320), normal(20, 512)
    compiled, plain = sessions(model, "highest")
    want = answer(plain, x)
    assert error(answer(compiled, x), want) <= 1.01 * error(run_onnxruntime(model, {"x": x})[0], want)


def test_blocks_stay_float32_unless_the_file_or_the_session_allows_less():
    model, x = block_model(64, 32, accuracy=0), normal(3, 64)
    compiled, plain = sessions(model, "highest")
    assert error(answer(compiled, x), answer(plain, x)) < 1e-6


def dense_model(depth, columns, node="y = MatMul(x, w)", dtype=np.float32, rows="N"):
    w = normal(depth, columns) * np.logspace(-2, 2, columns, dtype=np.float32)
    w[3, 1], w[3, 2], w[:, 5] = 0, 1e-7, 0
    w = w.T.copy() if "transB" in node else w
    return parse(f"g (float[{rows}, {depth}] x) => (y) {{ {node} }}", w=w.astype(dtype), b=normal(columns))


def test_high_products_hold_on_every_level(level):
    compiled, plain = sessions(dense_model(75, 53, rows=4))
    x = normal(4, 75)
    assert error(answer(compiled, x), answer(plain, x), axis=1).max() < 3e-4
    with np.errstate(all="ignore"):
        assert_same_infinities(answer(compiled, spoiled(x)), answer(plain, spoiled(x)))


@needs_int16
@pytest.mark.parametrize(
    ("model", "most_error"),
    [
        (dense_model(512, 320, "y = Gemm <transB = 1, alpha = 0.5> (x, w, b)"), 1e-3),
        (dense_model(512, 320, "v = Cast <to = 1> (w) y = MatMul(x, v)", np.float16), 1e-3),
        (dense_model(512, 320, "v = Cast <to = 1> (w) y = MatMul(x, v)", ml_dtypes.bfloat16), 1e-3),
        (block_model(512, 320, accuracy=0), 1e-4),
        (block_model(512, 320, accuracy=4), 1e-2),
    ],
    ids=["gemm", "float16", "bfloat16", "blocks", "int8"],
)
def test_a_rounded_row_does_not_depend_on_its_batch_or_the_threads(model, most_error):
    compiled, plain = sessions(model)
    x = normal(41, 512)
    x[8] *= 1e6
    got = answer(compiled, x)
    assert 2e-6 < error(got, answer(plain, x), axis=1).max() < most_error
    assert_same(answer(sessions(model, threads=2)[0], x), got, 0, 0)
    for rows in (slice(9, 10), slice(7, 9), slice(3, 8), slice(0, 0)):
        assert_same(answer(compiled, x[rows]), got[rows], 0, 0)
    with np.errstate(all="ignore"):
        for rows in (spoiled(x), spoiled(x)[1:2]):
            assert_same_infinities(answer(compiled, rows), answer(plain, rows))


@pytest.mark.parametrize("model", [dense_model(64, 48), block_model(64, 48, accuracy=0)], ids=["dense", "blocks"])
def test_rows_of_any_magnitude_keep_their_precision(model):
    compiled, plain = sessions(model)
    x = normal(7, 64) * np.float32([1e-30, 1e-22, 1e-10, 1, 1e10, 1e22, 1e33])[:, None]
    assert error(answer(compiled, x), answer(plain, x), axis=1).max() < 3e-4
    assert not answer(compiled, np.zeros_like(x)).any()


def test_the_largest_rows_do_not_overflow_before_the_result_does():
    compiled, plain = sessions(
        parse("g (float[N, 256] x) => (y) { y = MatMul(x, w) }", w=np.full((256, 48), 1e-3, "f4"))
    )
    x = np.full((1, 256), 3e38, np.float32)
    assert error(answer(compiled, x), answer(plain, x)) < 3e-4


@needs_int16
def test_a_long_sum_keeps_its_bits_and_an_outlier_costs_only_its_block():
    w = normal(2048, 48)
    w[5] = 0
    compiled, plain = sessions(parse("g (float[N, 2048] x) => (y) { y = MatMul(x, w) }", w=w))
    x = normal(2, 2048)
    x[1, 5] = 100
    errors = error(answer(compiled, x), answer(plain, x), axis=1)
    assert 2e-6 < errors[0] < 8e-5
    assert errors[1] < 3e-4


@needs_int16
def test_a_quiet_part_of_a_signal_keeps_its_precision():
    compiled, plain = sessions(parse("g (float[1, 32, T] x) => (y) { y = Conv(x, w) }", w=normal(32, 32, 3)))
    x = normal(1, 32, 40) * np.logspace(-10, 10, 40, dtype=np.float32)
    assert 2e-6 < error(answer(compiled, x), answer(plain, x), axis=1).max() < 3e-4


def test_gelu_after_a_rounded_product_keeps_its_ends_exact():
    bias = np.append(np.linspace(-5, 5, 1001), [-1e30, 1e30, -np.inf, np.inf, np.nan]).astype(np.float32)
    nodes = "p = MatMul(x, w) q = Add(p, b) e = Erf(q) y = Add(e, one)"
    model = parse(f"g (float[N, 32] x) => (y) {{ {nodes} }}", w=normal(32, len(bias)), b=bias, one=np.float32(1))
    got, want = (answer(session, np.zeros((1, 32), np.float32))[0] for session in sessions(model))
    assert_same(got, want, 0, 2e-5)
    assert not got[bias < -4].any()
    assert (got[bias > 4] == 2).all()


def test_a_row_that_is_parallel_to_a_column_does_not_overflow():
    w = np.sign(normal(4096, 48))
    w[:, 1], w[:, 2] = 1, np.eye(4096)[7]
    compiled, _ = sessions(parse("g (float[N, 4096] x) => (y) { y = MatMul(x, w) }", w=w))
    x = np.concatenate([w.T[:3], -w.T[:3]])
    assert error(answer(compiled, x), x @ w, axis=1).max() < 2e-3


def test_weights_that_are_not_finite_stay_float32():
    w = normal(64, 48)
    w[0, :2] = np.inf, np.nan
    compiled, plain = sessions(parse("g (float[N, 64] x) => (y) { y = MatMul(x, w) }", w=w))
    assert_same(answer(compiled, normal(5, 64)), answer(plain, normal(5, 64)), 1e-5, 1e-5)


def test_a_predicted_length_is_computed_in_float32():
    nodes = "p = MatMul(x, w) d = ReduceMax <keepdims = 0> (p) r = Range(zero, d, one) y = MatMul(x, v)"
    constants = {"w": normal(64, 48), "v": normal(64, 48, seed=1), "zero": np.float32(0), "one": np.float32(1)}
    model = parse(f"g (float[1, 64] x) => (r, y) {{ {nodes} }}", **constants)
    loops = onnxloom.to_text(model, stage="loops", target="x86_64-linux-avx2", matmul_precision="high")
    assert loops.count("int16_dot(") == 1


def test_so_is_what_a_predicted_length_repeats():
    nodes = "h = Relu(x) p = MatMul(h, w) d = ReduceMax <keepdims = 0> (p) r = Range(zero, d, one) y = MatMul(h, v)"
    constants = {"w": normal(64, 48), "v": normal(64, 48, seed=1), "zero": np.float32(0), "one": np.float32(1)}
    model = parse(f"g (float[1, 64] x) => (r, y) {{ {nodes} }}", **constants)
    assert "int16_dot(" not in onnxloom.to_text(
        model, stage="loops", target="x86_64-linux-avx2", matmul_precision="high"
    )


def test_rows_are_rounded_once_for_their_block_of_code():
    branch = "then_branch = t () => (p) { p = MatMul(x, w) }, else_branch = e () => (q) { q = Neg(x) }"
    nodes = f"a = If <{branch}> (c) b = MatMul(x, w) d = MatMul(x, v) y = Sum(a, b, d)"
    text = f"g (float[5, 64] x, bool c) => (y) {{ {nodes} }}"
    model = parse(text, w=normal(64, 64), v=normal(64, 64, seed=1))
    compiled, plain = sessions(model)
    for condition in (False, True):
        feeds = {"x": normal(5, 64), "c": np.array(condition)}
        assert error(compiled.run(None, feeds)[0], plain.run(None, feeds)[0]) < 3e-4
    loops = onnxloom.to_text(model, stage="loops", target="x86_64-linux-avx2", matmul_precision="high")
    assert loops.count("sqrt(") == 2


@needs_int16
@pytest.mark.parametrize(
    ("operator", "weights", "sizes"),
    [
        ("Conv <strides = [2, 2], pads = [1, 0, 1, 1]>", (30, 17, 3, 3), (13, 12)),
        ("Conv <strides = [2, 1]>", (50, 33, 1, 1), (9, 12)),
        ("Conv <pads = [1, 1, 1, 1]>", (48, 32, 1, 1), (9, 12)),
        ("Conv <pads = [1, 1, 1, 1]>", (128, 80, 3, 3), (9, 12)),
        ("Conv <pads = [2, 0]>", (22, 150, 3), (30,)),
        ('Conv <dilations = [3], auto_pad = "SAME_UPPER">', (16, 16, 5), (70,)),
        ("ConvTranspose <strides = [4], pads = [2, 2]>", (32, 12, 8), (30,)),
        ("ConvTranspose <strides = [2, 2], output_padding = [1, 0]>", (32, 48, 3, 2), (9, 12)),
    ],
)
def test_high_convolutions(operator, weights, sizes):
    (channels, filters) = weights[:2] if "Transpose" in operator else weights[1::-1]
    w = normal(*weights)
    w[1, 3] = 0
    names = ", ".join("HW"[: len(sizes)])
    text = f"g (float[N, {channels}, {names}] x) => (y) {{ y = {operator} (x, w, b) }}"
    compiled, plain = sessions(parse(text, w=w, b=normal(filters)))
    x = normal(3, channels, *sizes)
    x[1] *= 1e20
    x[2] = 0
    got = answer(compiled, x)
    assert is_native(compiled, {"x": x})
    assert 2e-6 < error(got.reshape(3, -1), answer(plain, x).reshape(3, -1), axis=1).max() < 5e-4
    assert_same(answer(compiled, x[:1]), got[:1], 0, 0)
    x[0, 3, 2], x[0, 4, 2], x[0, 5, 3], x[0, 3, 8] = np.inf, -np.inf, 1e3, np.inf
    x[2, 0, -1] = np.nan
    with np.errstate(all="ignore"):
        got, want = answer(compiled, x), answer(plain, x)
    assert_same_infinities(got, want)
    finite = np.isfinite(want[0])
    assert error(got[0][finite], want[0][finite]) < 5e-3


@pytest.mark.parametrize("name", LEVELS)
def test_every_level_multiplies_with_its_own_instruction(name):
    level = LEVELS[name]
    is_web = name in ("simd128", "relaxed")
    options = {"stage": "assembly", "target": f"{'web' if is_web else 'linux'}-{name}"}
    for_floats = "f32x4.mul" if is_web else "fmla"
    for_bytes = {"baseline": "pmaddwd", "dotprod": "sdot"}.get(name, "vpmaddubsw")
    for_bytes = for_floats if is_web or name == "neon" else for_bytes
    assert ("vpdpbusd" if "vnni" in name else for_bytes) in onnxloom.to_text(block_model(64, 32, rows=1), **options)
    for_int16 = for_floats if level.int16_dot_product is None else "vpdpwssd" if "vnni" in name else "pmaddwd"
    assert for_int16 in onnxloom.to_text(dense_model(64, 48, rows=1), matmul_precision="high", **options)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_scales_that_fit_16_bits_are_stored_so(level, dtype):
    node = "y = com.microsoft.MatMulNBits <K = 64, N = 19, block_size = 32, accuracy_level = 4> (x, w, s)"
    weights = np.random.default_rng(0).integers(0, 256, (19, 2, 16), np.uint8)
    scales = normal(38).astype(dtype).astype(np.float32)
    model, x = parse(f"g (float[1, 64] x) => (y) {{ {node} }}", w=weights, s=scales), rounded_to_int8(normal(1, 64), 32)
    compiled, plain = sessions(model, "highest")
    assert error(answer(compiled, x), answer(plain, x)) < 5e-5
    assert f" {np.dtype(dtype).name}[" in onnxloom.to_text(model, stage="lower", target="x86_64-linux-avx2")


def test_float_zero_points_stay_float32_as_in_onnxruntime():
    model, x = block_model(64, 32, zeros="float"), normal(3, 64)
    compiled, plain = sessions(model, "highest")
    assert error(answer(compiled, x), answer(plain, x)) < 1e-6
