"""Products of small weights, on vectors of every width and with every kind of dot product."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxloom
from onnxloom.compiler.targets import target
from onnxloom.compiler.targets.levels import LEVELS
from onnxloom.shipping.cargo import cargo_of
from support.models import assert_same, parse, run, single_node
from support.native import check_native, normal


def extremes(dtype, *shape, seed=0):
    """Half are the ends of the range, which a saturating instruction would get wrong."""
    rng, limits = np.random.default_rng([seed, *shape]), np.iinfo(dtype)
    anywhere = rng.integers(limits.min, limits.max, shape, endpoint=True)
    return np.where(rng.random(shape) < 0.5, rng.choice([limits.min, limits.max], shape), anywhere).astype(dtype)


@pytest.mark.parametrize(("data", "weights", "depth", "columns"), [("u1", "i1", 600, 170), ("i1", "u1", 37, 21)])
def test_integer_matrix_products_are_exact(level, data, weights, depth, columns):
    name = {"u1": "uint8", "i1": "int8"}[data]
    nodes = "y = MatMulInteger(x, w, zero, zeros) z = MatMulInteger(x, w)"
    constants = {"w": extremes(weights, depth, columns), "zeros": extremes(weights, columns)}
    model = parse(f"g ({name}[N, {depth}] x, {name} zero) => (y, z) {{ {nodes} }}", **constants)
    check_native(model, *({"x": extremes(data, rows, depth), "zero": np.array(7, data)} for rows in (1, 2, 5, 29, 0)))


@pytest.mark.parametrize(
    ("channels", "filters", "kernel", "options"),
    [
        (3, 20, 5, "strides = [2, 2], pads = [2, 1, 0, 2]"),
        (32, 40, 3, "pads = [1, 1, 1, 1]"),
        (24, 12, 3, "group = 3, pads = [1, 0, 0, 1], dilations = [2, 1]"),
        (96, 120, 3, "group = 2, pads = [1, 1, 1, 1]"),
        (12, 12, 3, "group = 12, pads = [1, 1, 1, 1]"),
    ],
)
def test_integer_convolutions_are_exact(level, channels, filters, kernel, options):
    group = int(options[8:10].strip(",")) if "group" in options else 1
    model = parse(
        f"g (uint8[N, {channels}, H, W] x) => (y) {{ y = ConvInteger <{options}> (x, w, zero, zeros) }}",
        w=extremes("i1", filters, channels // group, kernel, kernel),
        zero=np.uint8(131),
        zeros=extremes("i1", filters) // 16,
    )
    check_native(model, *({"x": extremes("u1", n, channels, h, w)} for n, h, w in [(1, 9, 14), (2, 5, 7)]))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("pair", [(64, 64), (65, 64), (127, 2), (100, 90), (3, 127), (127, 127), (128, 128)])
def test_bytes_on_either_side_of_saturating(level, pair, sign):
    """Every two bytes meet one pair of weights, so the tiles that are proved safe reach right up to the limit."""
    w = np.zeros((18, 17), np.int8)
    w[6:8, 16] = np.clip(np.multiply(pair, sign), -128, 127)
    x = np.zeros((256, 256, 18), np.uint8)
    x[..., 6], x[..., 7] = np.indices((256, 256))
    y = run(parse("g (uint8[N, 18] x) => (y) { y = MatMulInteger(x, w) }", w=w), {"x": x.reshape(-1, 18)}, "compiled")
    assert_same(y[0], x.reshape(-1, 18) @ w.astype(np.int32))


@pytest.mark.parametrize(("stride", "group"), [(1, 1), (2, 1), (1, 3)])
def test_one_pixel_that_saturates_reaches_every_window_over_it(level, stride, group):
    node = f"ConvInteger <strides = [{stride}, {stride}], group = {group}> (x, w)"
    x = extremes("u1", 1, 20 * group, 9, 23) // 4
    x[0, -20:, 4, 11] = 255
    text = f"g (uint8[1, {20 * group}, H, W] x) => (y) {{ y = {node} }}"
    check_native(parse(text, w=extremes("i1", 24, 20, 2, 3)), {"x": x})


@pytest.mark.parametrize("data", ["u1", "i1"])
def test_a_depthwise_layer_pads_with_the_zero_point_of_each_run(data):
    name, node = (
        np.dtype(data).name,
        "ConvInteger <group = 20, pads = [1, 2, 1, 1], strides = [1, 2]> (x, w, zero, own)",
    )
    text = f"g ({name}[N, 20, H, W] x, {name} zero) => (y) {{ y = {node} }}"
    model = parse(text, w=extremes("u1", 20, 1, 3, 3), own=extremes("u1", 20))
    check_native(model, *({"x": extremes(data, 2, 20, 5, 19), "zero": np.array(zero, data)} for zero in (0, 99)))


def test_an_integer_convolution_with_the_largest_sums_is_exact():
    feeds = {"x": np.full((1, 512, 12, 12), 255, np.uint8)}
    model = parse("g (uint8[1, 512, H, W] x) => (y) { y = ConvInteger(x, w) }", w=np.full((16, 512, 3, 3), -128, "i1"))
    assert (run(model, feeds, "compiled")[0] == -128 * 255 * 9 * 512).all()


@pytest.mark.parametrize(
    ("side", "pads", "group"),
    [("H, W", "1, 1, 1, 1", 1), ("7, 6", "1, 0, 2, 1", 1), ("13, 18", "0, 0, 0, 0", 1), ("H, W", "0, 1, 2, 1", 2)],
)
def test_convolutions_by_tiles(side, pads, group):
    nodes = f"c = Conv <pads = [{pads}], group = {group}> (x, w, b) y = Relu(c)"
    text = f"g (float[N, {96 * group}, {side}] x) => (y) {{ {nodes} }}"
    model = parse(text, w=normal(80 * group, 96, 3, 3) / 30, b=normal(80 * group))
    sides = [(1, 1), (9, 14)] if side == "H, W" else [map(int, side.split(","))]
    check_native(model, *({"x": normal(2, 96 * group, *own)} for own in sides), threads=2)


@pytest.mark.parametrize("classes", [3, 70])
def test_a_head_that_is_nothing_beside_its_layers(classes):
    nodes = "c = Conv(x, w) r = Relu(c) m = ReduceMean <keepdims = 0> (r, axes) y = MatMul(m, head)"
    constants = {"w": normal(24, 16, 1, 1), "axes": np.array([2, 3]), "head": normal(24, classes)}
    model = parse(f"g (float[N, 16, H, W] x) => (y) {{ {nodes} }}", **constants)
    check_native(model, *({"x": normal(rows, 16, 3, 2)} for rows in (1, 31)), threads=2)


@pytest.mark.parametrize(
    ("bits", "block", "depth", "zeros"), [(4, 32, 576, 0), (4, 16, 70, 1), (8, 64, 128, 2), (2, 16, 32, 1)]
)
def test_weights_in_blocks(level, bits, block, depth, zeros):
    blocks, columns = -(-depth // block), 250
    packed, scales = extremes("u1", columns, blocks, block * bits // 8), normal(columns * blocks) / 2**bits / 10
    origins = [None, extremes("u1", columns, -(-blocks * bits // 8)), normal(columns, blocks) + 100][zeros]
    inputs = [normal(1, depth), packed, scales, origins, None, normal(columns)]
    settings = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    constants = [1, 2, 5, *[3] * bool(zeros)]
    model, _ = single_node("MatMulNBits", inputs, 1, "com.microsoft", constants=constants, **settings)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    check_native(model, *({"x0": normal(rows, depth)} for rows in (1, 3, 20)))


# A node, the type of its weights, the rows of its scale if that has columns, and the bytes that a weight may take.
WIDENINGS = pytest.mark.parametrize(
    ("widening", "weights", "scale_rows", "most_bytes"),
    [
        ("Cast <to = 1> (q)", np.float16, None, 2),
        ("Cast <to = 1> (q)", ml_dtypes.bfloat16, None, 2),
        ("DequantizeLinear <axis = 1> (q, s)", np.int8, (), 1),
        ("DequantizeLinear <axis = 0, block_size = 32> (q, s)", ml_dtypes.int4, (8,), 0.63),
        ("DequantizeLinear <axis = 0, block_size = 100> (q, s)", np.int8, (3,), 1.25),
        ("DequantizeLinear (q, s)", ml_dtypes.uint4, None, 0.52),
    ],
)


def widened_product(widening, weights, scale_rows, columns):
    q = np.abs(normal(256, columns) * 2).clip(0, 7).astype(weights)
    scale = normal() if scale_rows is None else normal(*scale_rows, columns)
    return parse(f"g (float[N, 256] x) => (y) {{ w = {widening} y = MatMul(x, w) }}", q=q, s=scale / 20)


@WIDENINGS
@pytest.mark.parametrize("name", LEVELS)
def test_widened_weights_stay_small_on_every_level(tmp_path, name, widening, weights, scale_rows, most_bytes):
    # Every level's panels divide these columns, so none is padded.
    model = widened_product(widening, weights, scale_rows, 384)
    cargo = cargo_of(model, target.Target(name, "linux"), tmp_path, zipmap=True)
    assert 0 < cargo.weights.stat().st_size <= 1.03 * most_bytes * 256 * 384


@WIDENINGS
def test_widened_weights_give_the_same_bits_in_any_batch(widening, weights, scale_rows, most_bytes):
    model, x = widened_product(widening, weights, scale_rows, 320), normal(23, 256)
    session = check_native(model, {"x": normal(1, 256)}, {"x": x}, atol=1e-4)
    assert_same(session.run(None, {"x": x[7:8]})[0], session.run(None, {"x": x})[0][7:8], 0, 0)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_converts_both_ways(dtype):
    name, code = ("float16", 10) if dtype == np.float16 else ("bfloat16", 16)
    model = parse(f"g ({name}[N] x, float[M] z) => (y, w) {{ y = Cast <to = 1> (x) w = Cast <to = {code}> (z) }}")
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        between = x[:-1].astype(np.float32) / 2 + x[1:].astype(np.float32) / 2
        z = np.concatenate([between, *(np.nextafter(between, np.float32(way)) for way in (0, np.inf)), normal(9) * 1e5])
        check_native(model, {"x": x, "z": z}, rtol=0, atol=0)


QDQ = """
    xq = QuantizeLinear(x, step, zero)
    xr = DequantizeLinear(xq, step, zero)
    wr = DequantizeLinear <axis = {}> (w, steps)
"""


@pytest.mark.parametrize(
    ("shape", "weights", "axis", "node"),
    [
        ((8, 6, 5), (10, 8, 3, 3), 0, "Conv <pads = [1, 1, 1, 1]> (xr, wr, b)"),
        ((8,), (10, 8), 0, "Gemm <transB = 1, alpha = 0.5, beta = 2.0> (xr, wr, b)"),
        ((3, 8), (8, 10), 1, "MatMul(xr, wr)"),
    ],
)
def test_nodes_between_dequantizers_multiply_integers(shape, weights, axis, node):
    constants = {"w": extremes("i1", *weights), "steps": normal(10) / 100, "b": normal(10)}
    text = f"g (float[N, {', '.join(map(str, shape))}] x) => (y) {{ {QDQ.format(axis)} y = {node} }}"
    model, feeds = parse(text, step=np.float32(0.02), zero=np.uint8(120), **constants), {"x": normal(4, *shape)}
    assert any("Integer" in cost.operator for cost in check_native(model, feeds).profile(feeds, runs=1).nodes)


def test_grouped_heads_are_read_in_place():
    model = parse(
        """g (float[B, 6, S, 16] q, float[B, 2, T, 16] k) => (y) {
            apart = Unsqueeze(k, two)
            copies = Expand(apart, thrice)
            keys = Reshape(copies, joined)
            turned = Transpose <perm = [0, 1, 3, 2]> (keys)
            scaled = Mul(turned, quarter)
            scores = MatMul(q, scaled)
            shares = Softmax(scores)
            y = MatMul(shares, keys)
        }""",
        two=[2],
        thrice=[1, 1, 3, 1, 1],
        joined=[0, 6, -1, 16],
        quarter=np.float32(0.25),
    )
    all_feeds = [{"q": normal(2, 6, new, 16), "k": normal(2, 2, known, 16)} for new, known in [(9, 9), (1, 50), (2, 3)]]
    profile = check_native(model, *all_feeds).profile(all_feeds[1], runs=1)
    assert max(cost.own_bytes for cost in profile.nodes) < all_feeds[1]["k"].nbytes


@pytest.mark.elsewhere
@pytest.mark.parametrize("name", ["avx512", "avx512vnni", "avxvnni", "baseline", "dotprod", "neon"])
def test_every_level_has_code_for_small_weights(name, tmp_path):
    model = parse(
        """g (float[N, 128] x) => (y) {
            q, step, zero = DynamicQuantizeLinear(x)
            sums = MatMulInteger(q, bytes, zero)
            real = Cast <to = 1> (sums)
            wide = Cast <to = 1> (halves)
            product = MatMul(real, wide)
            y = Cast <to = 10> (product)
        }""",
        bytes=extremes("i1", 128, 600),
        halves=normal(600, 64, dtype=np.float16),
    )
    assert onnxloom.compile(model, tmp_path, target=f"linux-{name}")[0].stat().st_size > 100_000


def test_any_number_of_rows_and_columns_from_two_inputs(level):
    model = parse("g (float[N, 20] a, float[M, 20] b) => (y) { t = Transpose(b) p = MatMul(a, t) y = Tanh(p) }")
    check_native(model, *({"a": normal(rows, 20), "b": normal(rows * 7 % 75, 20)} for rows in range(1, 27)))


@pytest.mark.parametrize(
    ("left", "right", "body"),
    [
        ("[N,301]", (301, 333), "y = MatMul(a, b)"),
        ("[N,301]", (333, 301), "t = Transpose(b)  y = MatMul(a, t)"),
        ("[N,2048]", (70, 2048), "y = Gemm<transB=1>(a, b)"),
    ],
)
def test_large_weights_that_are_fed_are_gathered_a_panel_at_a_time(left, right, body):
    signature = f"(float{left} a, float{list(right)} b) => (float[N,M] y)"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> fed {signature} {{ {body} }}')
    assert "fed weights gathered" in onnxloom.to_text(model, stage="schedule", target="x86_64-linux-avx2")
    feeds = ({"a": normal(rows, int(left[3:-1])), "b": normal(*right)} for rows in (1, 7, 601))
    check_native(model, *feeds, atol=2e-4, threads=2)


def test_the_epilogue_of_fed_weights_reads_rows_of_other_tensors():
    text = """fed (float[N,301] a, float[301,333] b, float[N,333] c, float[333] d) => (float[N,333] y) {
        p = MatMul(a, b)  q = Add(p, d)  y = Add(q, c)
    }"""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    fixed = {"b": normal(301, 333), "d": normal(333)}
    check_native(model, *({"a": normal(rows, 301), "c": normal(rows, 333), **fixed} for rows in (1, 13)), atol=2e-4)


def test_the_keys_beyond_the_last_whole_panel_are_transposed_in_registers():
    text = "scores (float[N,64] q, float[N,64] k) => (float[N,N] y) { y = Gemm<transB=1>(q, k) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    assert "for n0%16, vectorized by 8" in onnxloom.to_text(model, stage="schedule", target="x86_64-linux-avx2")
    check_native(model, *({"q": normal(rows, 64), "k": normal(rows, 64)} for rows in (3, 16, 25, 31)), atol=1e-4)


def test_a_sum_of_two_batched_products_keeps_its_register_tiles():
    text = """both (float[N,T,12] a, float[N,12,384] b, float[N,T,12] c, float[N,12,384] d) => (float[N,T,384] y) {
        p = MatMul(a, b)  q = MatMul(c, d)  y = Add(p, q)
    }"""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    assert onnxloom.to_text(model, stage="schedule", target="x86_64-linux-avx2").count("tile of 6 rows") == 2
    rows, columns = normal(2, 2, 9, 12), normal(2, 2, 12, 384)
    check_native(model, {"a": rows[0], "b": columns[0], "c": rows[1], "d": columns[1]}, atol=1e-5)


def test_a_weights_gradient_sums_over_any_number_of_rows():
    text = "gradient (float[N,200] x, float[N,210] g) => (float[200,210] y) { y = Gemm<transA=1>(x, g) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    feeds = ({"x": normal(rows, 200), "g": normal(rows, 210)} for rows in (0, 1, 13, 256, 257, 700))
    check_native(model, *feeds, atol=2e-4, threads=2)
