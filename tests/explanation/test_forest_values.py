"""The Shapley values of random forests, against their definition."""

import numpy as np
import onnx
import pytest

import onnxloom
from onnxloom.forests import shapley_plan
from onnxloom.forests.shapley_plan import numbers_of
from support.forests import Branch, Forest, Leaf, random_forest
from support.shapley import brute_force


def explained(forest, rows, background, engine="compiled", threads=1):
    explainer = onnxloom.Explainer(
        onnxloom.InferenceSession(forest.model(), engine=engine), background, threads=threads
    )
    return explainer, explainer(rows).values.reshape(len(rows), forest.n_features, -1)


def by_definition(forest, rows, background):
    session = onnxloom.InferenceSession(forest.model(), engine="numpy")
    return brute_force(lambda feeds: session.run(["Y"], feeds)[0], {"X": rows}, {"X": background})


def summing_forest(seed, **fixed):
    n_targets, n_features = (3, 1, 4)[seed % 3], (2, 4, 5, 6)[seed % 4]
    op_type = "TreeEnsembleClassifier" if seed % 6 == 0 else ("TreeEnsemble", "TreeEnsembleRegressor")[seed // 2 % 2]
    aggregate = "SUM" if seed % 2 == 0 else "AVERAGE"
    settings = {"op_type": op_type, "aggregate": aggregate, "n_features": n_features, "n_targets": n_targets}
    return random_forest(seed, **settings | fixed)


@pytest.mark.parametrize("seed", range(36))
def test_values_equal_brute_force(seed, monkeypatch):
    # With little or no room for tables, some or all leaves are scanned.
    monkeypatch.setattr(shapley_plan, "MOST_TABLE_BYTES", (1 << 30, 20_000, 0)[seed // 12])
    forest = summing_forest(seed)
    rows, background = forest.rows(4), forest.rows((1, 7, 11)[seed % 3])
    explainer, values = explained(forest, rows, background, "numpy" if seed % 5 == 4 else "compiled")
    assert explainer.method == "tree"
    np.testing.assert_allclose(values, by_definition(forest, rows, background), atol=2e-5)
    np.testing.assert_allclose(explainer(rows).predictions.reshape(4, -1), forest.expected(rows)[-1], atol=4e-5)


def test_paths_longer_than_a_table_equal_brute_force():
    forest = summing_forest(1, n_features=10, size=(40, 2, 0.1), dtype=np.float32)
    rows, background = forest.rows(2), forest.rows(3)
    explainer, values = explained(forest, rows, background)
    numbers = numbers_of(explainer._method.values._forests._plan.memory)
    assert 0 < numbers["n_tabled"] < numbers["n_leaves"]
    np.testing.assert_allclose(values, by_definition(forest, rows, background), atol=1e-5)


@pytest.mark.parametrize("n_background", [63, 64, 65, 300])
def test_native_values_equal_numpy_ones_for_any_size_of_background(n_background):
    forest = summing_forest(5, n_features=19, size=(40, 1, 0.1), dtype=np.float32)
    rows, background = forest.rows(9), forest.rows(n_background)
    native, plain = (explained(forest, rows, background, engine)[1] for engine in ("compiled", "numpy"))
    np.testing.assert_allclose(native, plain, atol=1e-5)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads():
    forest = summing_forest(2, n_features=19, size=(12, 5, 0.1), dtype=np.float32)
    rows, background = forest.rows(2100), forest.rows(20)
    explainer, values = explained(forest, rows, background)
    np.testing.assert_array_equal(explained(forest, rows, background, threads=3)[1], values)
    for part in (slice(0, 1), slice(2099, None), slice(5, 7), slice(1000, 1041)):
        np.testing.assert_array_equal(explainer(rows[part]).values, values[part])


def conjunction(n_features, weight=1.0):
    """One tree that gives `weight` if every feature is positive."""
    node = Leaf([(0, weight)])
    for feature in range(n_features):
        node = Branch(feature, "GT", 0.0, False, node, Leaf([(0, 0.0)]))
    return Forest("TreeEnsemble", np.float64, n_features, 1, "SUM", 0, [node])


@pytest.mark.parametrize(("n_features", "weight"), [(17, 1.0), (32, 1e300), (33, 1e-300), (64, 1.0), (65, 1.0)])
def test_the_columns_of_a_conjunction_share_it_equally(n_features, weight):
    rows, background = np.ones((1, n_features)), np.ones((2, n_features))
    background[0], background[1, :5] = -1, -1
    explainer, values = explained(conjunction(n_features, weight), rows, background)
    wanted = weight * (1 / n_features + (np.arange(n_features) < 5) / 5) / 2
    if n_features <= 64:
        assert explainer.method == "tree"
        np.testing.assert_allclose(values[0, :, 0], wanted, rtol=1e-6)
    else:
        assert (explainer.method, explainer.why_not_exact) == ("sampled", "a path of its trees tests over 64 columns")
        np.testing.assert_allclose(values[0, :, 0], wanted, atol=0.04)


def test_tables_stay_within_their_bound(monkeypatch):
    monkeypatch.setattr(shapley_plan, "MOST_TABLE_BYTES", 100_000)
    forest = summing_forest(1, n_features=19, size=(9, 7, 0.02), dtype=np.float32)
    explainer, _ = explained(forest, forest.rows(1), forest.rows(5))
    assert 0 < explainer._method.values._forests._feeds["tables"].nbytes <= 100_000


def test_trees_that_test_nothing_give_zeros():
    forest = Forest("TreeEnsembleRegressor", np.float32, 3, 1, "SUM", 0, [Leaf([(0, 2.0)])])
    explainer, values = explained(forest, forest.rows(2), forest.rows(3))
    assert not values.any()
    assert explainer(forest.rows(2)).base_values.tolist() == [2, 2]


def test_the_largest_vote_is_no_sum_and_is_enumerated():
    forest = random_forest(3, op_type="TreeEnsemble", aggregate="MAX", n_features=4, n_targets=2, size=(3, 5, 0.1))
    rows, background = forest.rows(3), forest.rows(5)
    explainer, values = explained(forest, rows, background, "numpy")
    assert explainer.method == "enumerated"
    np.testing.assert_allclose(values, by_definition(forest, rows, background), atol=1e-6)


def test_a_model_file_cannot_reach_the_kernels(engine):
    sizes = dict.fromkeys(("size", "scratch_bytes", "block_rows", "work"), 8)
    node = onnx.helper.make_node("ForestShapley", ["b", "p"], ["y"], domain="onnxloom", patterns="uint32", **sizes)
    infos = [onnx.helper.make_tensor_value_info(*info) for info in (("b", 1, [1, 1]), ("p", 2, [256]), ("y", 1, None))]
    graph = onnx.helper.make_graph([node], "g", infos[:2], infos[2:])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("onnxloom", 1)])
    feeds = {"b": np.zeros((1, 1), np.float32), "p": np.full(256, 127, np.uint8)}
    with pytest.raises(onnxloom.RunError, match="only an Explainer can make it"):
        onnxloom.InferenceSession(model, engine=engine).run(None, feeds)
