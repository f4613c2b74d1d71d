"""Each kind of loop that the compiler writes, at widths that leave ragged vectors and tiles."""

import numpy as np
import pytest

import onnxloom
from support.models import assert_same, parse, run, single_node
from support.native import check_native, is_native, kernels_run, normal

ROWS = (1, 5, 13, 100)


@pytest.mark.parametrize(("inner", "width"), [(1, 1), (30, 2), (7, 17), (100, 10), (33, 131), (700, 64)])
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_dense_layer(inner, width, name, dtype):
    model = parse(
        f"g ({name}[N, {inner}] X) => ({name}[N, {width}] Y) {{ p = MatMul(X, W)\n s = Add(p, B)\n Y = Relu(s) }}",
        W=normal(inner, width, dtype=dtype) / inner**0.5,
        B=normal(width, dtype=dtype),
    )
    check_native(model, *({"X": normal(rows, inner, dtype=dtype)} for rows in ROWS))


@pytest.mark.parametrize("flips", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_product_of_two_feeds_of_unknown_sizes(flips):
    model = parse(
        f"""g (float[A, B] X, float[C, D] W) => (float[E, F] Y) {{
            Y = Gemm <transA = {flips[0]}, transB = {flips[1]}> (X, W)
        }}"""
    )
    sizes = [(2, 3, 2), (13, 17, 70), (50, 64, 5), (1, 9, 129)]
    check_native(
        model,
        *(
            {"X": normal(m, k).T.copy() if flips[0] else normal(m, k), "W": normal(n, k) if flips[1] else normal(k, n)}
            for m, k, n in sizes
        ),
    )


@pytest.mark.parametrize(
    "op_type", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp"]
)
@pytest.mark.parametrize("axes", [[0], [2], [0, 2], [0, 1, 2]])
def test_reductions_keep_nan(op_type, axes):
    model = parse(f"g (float[A, 19, C] X) => (float[] Y) {{ Y = {op_type} <keepdims = 0> (X, axes) }}", axes=axes)
    spoiled = normal(18, 19, 70)
    spoiled[3, 4, 69], spoiled[17, 18, 0] = np.nan, np.inf
    check_native(model, {"X": normal(2, 19, 3)}, {"X": normal(18, 19, 70)}, {"X": spoiled}, atol=1e-4)


def test_a_long_sum_keeps_its_precision():
    x = np.full(5_000_000, 0.1, np.float32)
    session = onnxloom.InferenceSession(parse("g (float[N] X) => (float Y) { Y = ReduceMean <keepdims = 0> (X) }"))
    assert session.run(None, {"X": x})[0] == np.float32(0.1)


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("width", [2, 40])
def test_arg_max_with_ties_and_nan(width, last):
    x = np.round(normal(50, width))
    x[::7, 1] = np.nan
    text = f"g (float[N, {width}] X) => (int64[N, 1] Y) {{ Y = ArgMax <axis = 1, select_last_index = {last}> (X) }}"
    check_native(parse(text), {"X": x})


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize(
    ("length", "k", "largest"), [(5, 5, 0), (16, 1, 1), (203, 7, 0), (203, 40, 1), (64, 48, 0), (700, 128, 0)]
)
def test_top_k_with_ties_and_nan(dtype, length, k, largest):
    x = np.round(normal(9, length) * 8).astype(dtype)
    if x.dtype.kind == "f":
        x[::2, 3], x[1, :2], x[3] = np.nan, (0.0, -0.0), np.inf
    check_native(*single_node("TopK", [x, np.array([k])], n_outputs=2, constants=[1], largest=largest))


@pytest.mark.parametrize(
    ("channels", "kernel", "attributes"),
    [
        (3, (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        (18, (70, 18, 3, 3), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
        (18, (5, 18, 1, 1), {}),
        (18, (18, 1, 3, 3), {"group": 18, "pads": [1, 0, 2, 1]}),
        (18, (12, 6, 2, 3), {"group": 3, "dilations": [2, 1]}),
    ],
)
def test_convolution(channels, kernel, attributes):
    inputs = [normal(2, channels, 15, 14), normal(*kernel) / 8, normal(kernel[0])]
    check_native(*single_node("Conv", inputs, constants=[1, 2], **attributes))


def test_a_residual_network_on_images_of_any_size():
    model = parse(
        """g (float[N, 3, H, W] X) => (float[N, 20] Y) {
            a = Conv <pads = [1, 1, 1, 1]> (X, W1)
            b = BatchNormalization(a, scale, bias, bias, scale)
            c = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (b)
            d = Conv <pads = [1, 1, 1, 1]> (c, W2, bias)
            e = Add(c, d)
            f = AveragePool <kernel_shape = [2, 2], pads = [1, 1, 0, 0]> (e)
            g = GlobalAveragePool(f)
            Y = Flatten(g)
        }""",
        W1=normal(20, 3, 3, 3) / 5,
        W2=normal(20, 20, 3, 3) / 13,
        scale=np.exp(normal(20)),
        bias=normal(20),
    )
    check_native(model, {"X": normal(1, 3, 9, 20)}, {"X": normal(5, 3, 32, 31)})


def test_attention_with_sizes_read_from_shapes():
    model = parse(
        """g (float[B, S, 24] X) => (float[B, S, 24] Y) {
            size = Shape <end = 2> (X)
            split = Concat <axis = 0> (size, heads)
            parts = Reshape(X, split)
            q = Transpose <perm = [0, 2, 1, 3]> (parts)
            k = Transpose <perm = [0, 2, 3, 1]> (parts)
            scores = MatMul(q, k)
            shares = Softmax(scores)
            mixed = MatMul(shares, q)
            back = Transpose <perm = [0, 2, 1, 3]> (mixed)
            whole = Shape(X)
            joined = Reshape(back, whole)
            Y = LayerNormalization(joined, scale)
        }""",
        heads=[3, -1],
        scale=normal(24),
    )
    check_native(model, {"X": normal(1, 1, 24)}, {"X": normal(3, 37, 24)}, {"X": normal(40, 70, 24)})


def test_data_far_from_the_origin_loses_nothing():
    points, rows = normal(40, 5) + 10_000, normal(30, 5) + 10_000
    model, feeds = single_node("CDist", [rows, points], 1, "com.microsoft", constants=[1], metric="sqeuclidean")
    exact = np.square(rows.astype(float)[:, None] - points).sum(axis=2)
    np.testing.assert_allclose(check_native(model, feeds).run(None, feeds)[0], exact, rtol=1e-6)


def test_no_product_and_sum_are_merged_into_one_rounding():
    model = parse("g (float[N] X) => (float[N] Y) { p = Mul(X, a)\n s = Add(p, a)\n Y = Div(s, a) }", a=np.float32(0.3))
    check_native(model, {"X": normal(1000)}, rtol=0, atol=0)


def test_a_chain_is_one_kernel_and_its_middle_can_still_be_asked_for():
    model = parse("g (float[N] X) => (float[N] Y) { a = Exp(X)\n b = Mul(a, a)\n Y = Add(a, b) }")
    feeds = {"X": normal(20)}
    session = check_native(model, feeds)
    (step,) = session.profile(feeds).nodes
    assert (step.operator, step.kernel) == ("Exp+Mul+Add", "native:elementwise")
    assert_same(session.run(["b"], feeds), [np.exp(2 * feeds["X"])])


def test_a_chain_longer_than_one_kernel():
    steps = "\n".join(f"v{i + 1} = {'Tanh' if i % 2 else 'Neg'}(v{i})" for i in range(3000))
    check_native(parse(f"g (float[N] v0) => (float[N] v3000) {{ {steps} }}"), {"v0": normal(9)})


def test_a_size_of_one_that_broadcasts():
    model = parse("g (float[N] X, float[M] Z) => (float[K] Y) { Y = Add(X, Z) }")
    check_native(model, *({"X": normal(n), "Z": normal(m)} for n, m in [(4, 4), (4, 1), (1, 6), (1, 1), (5, 5)]))


def test_feeds_that_disagree_on_a_name():
    model = parse("g (float[N] X, float[N] Z) => (int64[1] a, float[N] Y) { a = Shape(Z)\n Y = Neg(X) }")
    check_native(model, {"X": normal(3), "Z": normal(3)}, {"X": normal(3), "Z": normal(5)})


@pytest.mark.parametrize("table", [3, 50])
@pytest.mark.parametrize("rows", [2, 200_000])
def test_an_index_out_of_range_is_refused(table, rows):
    model = parse("g (int64[N] I) => (float[N] Y) { Y = Gather(T, I) }", T=normal(table))
    indices = np.arange(rows) % table - 1
    session = check_native(model, {"I": indices}, threads=2)
    indices[-1] = table
    with pytest.raises(onnxloom.RunError, match="Gather"):
        session.run(None, {"I": indices})


def test_operators_with_no_native_form_run_between_regions():
    model = parse("""g (float[N] X) => (float[M] Y) {
        a = Relu(X) s = Cast <to = 8> (a) b = Cast <to = 1> (s) c = Exp(b) Y = Softmax(c) }""")
    session = onnxloom.InferenceSession(model)
    for x in (np.arange(-3, 3, dtype=np.float32), np.arange(6, dtype=np.float32) / 6, np.zeros(6, np.float32)):
        assert_same(session.run(None, {"X": x}), run(model, {"X": x}))
    assert sum("native" not in kernel for kernel in kernels_run(session, {"X": x})) == 2


def test_a_kernel_of_the_user_replaces_the_native_one():
    model = parse("g (float[N] X) => (float[N] Y) { a = Relu(X)\n Y = Neg(a) }")
    session = onnxloom.InferenceSession(model, operators={("", "Relu"): lambda x: x + 1})
    assert_same(session.run(None, {"X": normal(4)}), [-(normal(4) + 1)])
    assert not is_native(session, {"X": normal(4)})


def test_a_shortcut_still_checks_what_can_differ():
    model, feeds = single_node("OneHotEncoder", [np.array([["a"]], object)], 3, "ai.onnx.ml", cats_strings=["a", "b"])
    session = onnxloom.InferenceSession(model)
    for word, want in [("a", [1, 0]), ("b", [0, 1]), (b"b", [0, 1]), ("c", [0, 0])]:
        assert session.run(None, {"x0": np.array([[word]], object)})[0].ravel().tolist() == want
    with pytest.raises(onnxloom.FeedError, match="not text"):
        session.run(None, {"x0": np.array([[3]], object)})
    with pytest.raises(onnxloom.FeedError, match="no input 'extra'"):
        session.run(None, feeds | {"extra": 1})
