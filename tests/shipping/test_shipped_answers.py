"""A wheel and a C library give what a session gives."""

import numpy as np
import onnx
import pytest

import onnxloom
from support.cases import CASES, data_sets, feeds_of
from support.models import assert_same, parse
from support.native import normal
from support.shipped import BRANCH_IN_LOOP, CError, CModel, shipped_package

EXPORTS = [
    *("columns_onehot_logreg", "columns_ordinal_forest", "lgbm_multiclass_strings", "knn_classifier_scan"),
    *("torch_cnn_dynamo", "torch_embedding_bag_legacy", "torch_lstm_legacy", "quantized_mlp_dynamic"),
]


def check_shipped(model, all_feeds, folder):
    wheel, library = shipped_package(model, folder).InferenceSession(), CModel(model, folder)
    with_maps, with_arrays = (onnxloom.InferenceSession(model, engine="numpy", zipmap=z) for z in (True, False))
    for feeds in all_feeds * 2:
        assert_same(wheel.run(None, feeds), with_maps.run(None, feeds), 1e-4, 1e-4)
        assert_same(library.run([*feeds.values()]), with_arrays.run(None, feeds), 1e-4, 1e-4)
    assert [vars(arg) for arg in wheel.get_outputs()] == [vars(arg) for arg in with_maps.get_outputs()]
    assert vars(wheel.get_modelmeta()) == vars(with_maps.get_modelmeta())
    return wheel, library


@pytest.mark.filterwarnings("ignore:The compiled files hold rows of the training data")
@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.thorough
def test_exports(name, tmp_path):
    model = onnx.load((case := CASES / "exports" / name) / "model.onnx")
    check_shipped(model, [feeds_of(model, inputs) for inputs, _ in data_sets(case)], tmp_path)


def test_branches_loops_and_sizes_from_data(tmp_path):
    model = parse(BRANCH_IN_LOOP, zero=np.float32(0), three=normal(3))
    check_shipped(model, [{"count": np.array(n), "x": normal(size)} for n, size in [(5, 2), (0, 4), (40, 7)]], tmp_path)


def test_outputs_that_are_feeds_constants_or_one_another(tmp_path):
    model = parse(
        "g (float[N] x) => (a, b, c, d) { a = Identity(x) b = Neg(x) c = Identity(b) d = Identity(w) }", w=normal(2000)
    )
    wheel, _ = check_shipped(model, [{"x": normal(3)}], tmp_path)
    a, b, c, d = wheel.run(None, {"x": (x := normal(3))})
    assert not (np.shares_memory(a, x) or np.shares_memory(b, c)) and d.flags.writeable


def test_each_run_draws_anew(tmp_path):
    model = parse("g (float[N] x) => (y) { y = RandomNormalLike(x) }")
    wheel, library = shipped_package(model, tmp_path).InferenceSession(), CModel(model, tmp_path)
    draws = [run()[0][0] for run in [lambda: wheel.run(None, {"x": normal(2)}), lambda: library.run([normal(2)])] * 2]
    assert len(set(draws)) == 4


def test_names_and_strings_stay_text(tmp_path):
    odd = ['*/ #error no\n"??/', "%s%n\\", "é\U0001f600"]
    model = parse("""g (string[N] x) => (y) { y = ai.onnx.ml.LabelEncoder <default_string = "?"> (x) }""")
    (node,) = model.graph.node
    node.attribute.extend(
        onnx.helper.make_attribute(*pair) for pair in [("keys_strings", odd), ("values_strings", odd[::-1])]
    )
    model.graph.input[0].name = node.input[0] = node.name = odd[0]
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = model.doc_string = odd[0]
    model.graph.output[0].name = node.output[0] = odd[1]
    _, library = check_shipped(model, [{odd[0]: np.array([*odd, "other", ""], object)}], tmp_path)
    with pytest.raises(CError, match="#error no"):
        library.run([normal(2)])


def test_errors_name_their_cause(tmp_path):
    model = parse("g (float[N, 3] x, int64[N] i) => (y) { [pick] p = Gather(x, i) y = Concat <axis = 1> (p, x) }")
    package, library = shipped_package(model, tmp_path), CModel(model, tmp_path)
    wheel, x, i = package.InferenceSession(threads=2), normal(2, 3), np.array([1, 0])
    for feeds, error, in_python, status, in_c in [
        ((x[:, :2], i), package.FeedError, "dimension 1 must be 3, not 2", 1, "dimension 1 must be 3, not 2"),
        ((x, i[:1]), package.FeedError, "must be equal", 1, "dimension 0 must be 2, not 1"),
        ((x, i + 0.5), package.FeedError, "not every value fits int64", 1, "'i' expects int64"),
        ((x, i + 1), package.RunError, "'pick' failed: an index", 2, "'pick' failed: an index"),
    ]:
        with pytest.raises(error, match=in_python):
            wheel.run(None, dict(zip("xi", feeds, strict=True)))
        with pytest.raises(CError, match=in_c) as caught:
            library.run(feeds)
        assert caught.value.args[0] == status
    for outputs, feeds, message in [(["z"], {"x": x, "i": i}, "no output 'z'"), (None, {"x": x}, "input 'i'")]:
        with pytest.raises(package.FeedError, match=message):
            wheel.run(outputs, feeds)
    assert_same([*wheel.run(["y"], {"x": x.tolist(), "i": i}), *library.run([x, i])], [np.c_[x[::-1], x]] * 2)


def test_a_size_that_is_one_by_chance_may_be_any(tmp_path):
    model = parse("g (float16[N] x) => (y) { y = Slice(x, zero, end, zero, step) }", zero=[0], end=[2**40], step=[300])
    check_shipped(model, [{"x": normal(size, dtype=np.float16)} for size in (200, 1000)], tmp_path)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("g (float[A] x, float[B] z) => (y) { y = Add(x, z) }", [((3,), (3,)), ((1,), (4,)), ((4,), (1,))]),
        ("g (float[?, ?] x, float[?, ?] z) => (y) { y = Mul(x, z) }", [((2, 3), (2, 3)), ((2, 1), (1, 5))]),
        (
            """g (float[A] x, float[B] z) => (y) {
                n = Shape(x) start = Sub(n, four) last = Slice(x, start, n) y = Concat <axis = 0> (last, z)
            }""",
            [((9,), (2,)), ((3,), (1,)), ((1,), (0,))],
        ),
    ],
    ids=["broadcast", "unnamed", "from_the_end"],
)
def test_all_that_a_session_accepts(text, shapes, tmp_path):
    check_shipped(parse(text, four=[4]), [{"x": normal(*x), "z": normal(*z)} for x, z in shapes], tmp_path)


def test_a_c_library_leaves_out_the_work_of_outputs_that_are_not_wanted(tmp_path):
    model = parse("g (float[N] x, int64[M] i) => (y, z, w) { y = Gather(x, i) z = Neg(x) w = Identity(x) }")
    library, x, bad = CModel(model, tmp_path), normal(3), np.array([7])
    assert_same(library.run([x, bad], [0, 1, 1]), [-x, x])
    assert library.run([x, bad], [0, 0, 0]) == []
    with pytest.raises(CError, match="an index"):
        library.run([x, bad], [1, 0, 0])
    assert_same(library.run([x, bad - 6]), [x[1:2], -x, x])


def test_a_c_librarys_threads_change_no_bit(tmp_path):
    model = parse(
        "g (float[N, 256] x, int64[N] i) => (y, z) { p = MatMul(x, w) y = Softmax <axis = 0> (p) z = Gather(p, i) }",
        w=normal(256, 256),
    )
    library, feeds = CModel(model, tmp_path), [normal(1000, 256), np.arange(1000)]
    alone = library.run(feeds)
    for count, got in [(3, 3), (2, 2), (0, 1), (4, 4)]:
        assert library.library.m_set_threads(library.context, count) == got
        assert_same(library.run(feeds), alone, 0, 0)
    with pytest.raises(CError, match="an index"):
        library.run([feeds[0], feeds[1] + 1])
    assert_same(library.run(feeds), alone, 0, 0)
