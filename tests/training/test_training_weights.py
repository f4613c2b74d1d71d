"""Finding weights wherever exporters store them, choosing among them, and putting them back."""

import pickle

import numpy as np
import onnx
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from onnxloom import GradientError
from onnxloom.estimators import TrainingError, list_weights
from support.cases import CASES
from support.models import parse, run, run_onnxruntime
from support.training import export, initializers, linear_model, normal, regression_data, regressor, without_floats


def roles(model):
    path = CASES / "exports" / model / "model.onnx" if isinstance(model, str) else model
    return {weight.name: weight.role for weight in list_weights(path)}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("mlp_binary_opset18", {"coefficient1": "weight", "intercepts1": "bias", "unity": "literal"}),
        ("torch_cnn_legacy", {"2.weight": "weight", "2.bias": "bias", "2.running_var": "running statistic"}),
        ("columns_onehot_logreg", {"Scaler.scale": "preprocessing", "LinearClassifier.intercepts": "bias"}),
        ("tfidf_logreg", {"idfcst": "preprocessing", "LinearClassifier.coefficients": "weight"}),
        ("columns_ordinal_forest", {"Scaler.offset": "does not reach the loss"}),
        ("gb_binary", {"TreeEnsembleClassifier.class_weights": "weight", "TreeEnsembleClassifier.base_values": "bias"}),
        ("nusvr_sigmoid", {"SVM.coefficients": "weight", "SVM.rho": "bias"}),
        ("torch_conv1d_legacy", {"onnx::Mul_57": "weight", "/3/Constant_1_output_0": "literal"}),
        ("torch_unet_legacy", {"leave.bias": "bias", "/Constant_output_0": "setting or stored data"}),
        ("torch_lstm_legacy", {"onnx::LSTM_353": "weight", "onnx::LSTM_352": "bias"}),
        ("ridge_double", {"coef": "weight", "intercept": "bias"}),
    ],
)
def test_roles_in_real_exports(case, expected):
    assert roles(case).items() >= expected.items()


def test_what_is_no_weight_is_left_out():
    model = parse(
        """g (float[N,3] x) => (float[N,3] y, float[N,3] other) {
            centred = Sub(x, mean)
            h = MatMul(centred, w)
            shifted = Add(h, b)
            masked = Add(shifted, mask)
            p = Softmax(masked)
            safe = Add(p, epsilon)
            y = Sub(one, safe)
            other = Mul(x, unused)
        }""",
        **{name: normal(3) for name in ("mean", "b", "unused")},
        w=normal(3, 3),
        mask=np.float32([0, 0, -np.inf]),
        epsilon=np.float32(1e-5),
        one=np.float32([1]),
    )
    assert roles(model) == {
        **{"mean": "preprocessing", "b": "bias", "unused": "does not reach the loss", "w": "weight"},
        **{"mask": "mask", "epsilon": "literal", "one": "literal"},
    }
    assert [weight.name for weight in list_weights(model) if weight.trained_by_default] == ["b", "w"]


def test_rotary_frequencies_and_a_made_up_bias_are_left_out():
    model = parse(
        """g (float[N,3] x, int64[N,1] positions) => (float[N,3] y) {
            places = Cast <to = 1> (positions)
            angles = MatMul(places, frequencies)
            turns = Cos(angles)
            h = MatMul(x, w)
            turned = Mul(h, turns)
            scaled = Mul(turned, alpha)
            waves = Sin(scaled)
            y = LayerNormalization(waves, gain, Constant_4_output_0)
        }""",
        **{name: normal(3) for name in ("alpha", "gain")},
        frequencies=np.float32([[1, 0.05, 0.002]]),
        w=normal(3, 3),
        Constant_4_output_0=np.zeros(3, np.float32),
    )
    assert {weight.name for weight in list_weights(model) if weight.trained_by_default} == {"w", "alpha", "gain"}


ROTARY = 10000 ** -(np.arange(16) / 16)
# Llama 3 and YaRN slow the low frequencies down, and blend those in between.
STRETCHED = ROTARY / np.interp(np.arange(16), [4, 9], [1, 8])
ROTATED = (
    "h = MatMul(x, w)  both = Concat <axis = 1> (waves, waves)  wide = Concat <axis = 1> (h, h)  t = Mul(wide, both)"
)
FEATURES = "h = MatMul(x, w)  t = Concat <axis = 1> (h, waves)"


@pytest.mark.parametrize("product", ["Mul", "MatMul"])
@pytest.mark.parametrize(
    ("values", "use", "is_trained"),
    [
        (ROTARY, FEATURES, False),
        (np.repeat(1 / ROTARY[::2], 2), FEATURES, False),
        (2 * np.pi / np.tile([24, 7, 365, 12], 4), FEATURES, False),
        (STRETCHED, ROTATED, False),
        (np.where(np.arange(16) < 4, ROTARY, 0), ROTATED, False),
        (normal(16), FEATURES, True),
        (np.abs(normal(16)), ROTATED, True),
        (ROTARY * (1 + normal(16) / 20), FEATURES, True),
    ],
)
def test_frequencies_are_trained_unless_they_follow_a_formula(product, values, use, is_trained):
    model = parse(
        f"""g (float[N,3] x, int64[N,1] times) => (float[N,1] y) {{
            places = Cast <to = 1> (times)  turns = {product}(places, omega)  angles = Add(turns, phi)
            waves = Sin(angles)  {use}  y = MatMul(t, last)
        }}""",
        omega=values[None].astype(np.float32),
        phi=np.zeros(16, np.float32),
        w=normal(3, 16),
        last=normal(32, 1),
    )
    trained = {weight.name for weight in list_weights(model) if weight.trained_by_default}
    assert trained == {"w", "last"} | ({"omega", "phi"} if is_trained else set())


WAVES = np.hstack([wave(np.arange(40)[:, None] * ROTARY[::4]) for wave in (np.sin, np.cos)])


@pytest.mark.parametrize(
    ("table", "is_trained"),
    [
        (WAVES, False),
        (WAVES[:9].astype(np.float16), False),
        (WAVES + normal(40, 8) / 50, True),
        (np.zeros((40, 8)), True),
        (np.ones((40, 8)), True),
        (np.eye(40, 8), True),
    ],
)
def test_a_table_of_positions_is_trained_unless_it_is_sinusoidal(table, is_trained):
    text = "g (int64[N] places) => (float[N,1] y) { code = Gather(table, places)  y = MatMul(code, w) }"
    model = parse(text, table=table.astype(np.float32), w=normal(8, 1))
    assert (roles(model)["table"] == "weight") == is_trained


def test_a_run_of_format_2_goes_on_with_the_weights_that_its_default_chose():
    text = "g (int64[N] places) => (float[N,1] y) { code = Gather(table, places)  y = MatMul(code, w) }"
    model, x = parse(text, table=WAVES.astype(np.float32), w=normal(8, 1)), np.arange(40)
    state = regressor(model, weights_to_train=["table", "w"]).fit(x, x / 40).get_state()
    going_on = regressor(model).set_state(state | {"format": 2}).partial_fit(x, x / 40)
    assert not np.array_equal(going_on.trained_coef_["table"], state["weights"]["table"])


def test_the_weights_of_fused_operators_are_trained():
    shapes = {"words": (9, 4), "places": (5, 4), "qkv": (4, 12), "qkv_b": (12,), "last": (4, 1)}
    shapes |= dict.fromkeys(("g1", "b1", "g2", "b2", "b3", "b4", "g3"), (4,))
    model = parse(
        """g (int32[N,5] ids) => (float[N,5,1] y) {
            e, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , g1, b1)
            a = com.microsoft.Attention <num_heads = 2> (e, qkv, qkv_b)
            n = com.microsoft.SkipLayerNormalization(a, e, g2, b2, b3)
            h = com.microsoft.BiasGelu(n, b4)
            r = com.microsoft.SkipSimplifiedLayerNormalization(h, n, g3)
            y = MatMul(r, last)
        }""",
        **{name: normal(*shape, seed=number) for number, (name, shape) in enumerate(shapes.items())},
    )
    ids = np.arange(20, dtype=np.int32).reshape(4, 5) % 9
    fitted, before = regressor(model).fit(ids, normal(4, 5)), initializers(model)
    assert {name for name, value in fitted.trained_coef_.items() if (value != before[name]).any()} == set(shapes)


def test_a_projection_in_front_of_a_model_is_preprocessing():
    x, y = regression_data()
    found = list_weights(export(make_pipeline(PCA(2, whiten=True), Ridge()).fit(x, y), x))
    trained = [weight.name for weight in found if weight.trained_by_default]
    assert trained == ["LinearRegressor.coefficients", "LinearRegressor.intercepts"]


def test_a_model_of_single_numbers_trains_them():
    model = parse("g (float[N] x) => (float[N] y) { p = Mul(x, a)\n y = Add(p, b) }", a=np.float32(0), b=np.float32(0))
    x = normal(40)
    fitted = regressor(model, optimizer="sgd", learning_rate=0.3, max_iter=40).fit(x, 3 * x - 1)
    np.testing.assert_allclose([fitted.trained_coef_["a"], fitted.trained_coef_["b"]], [3, -1], atol=1e-3)


CONSTANT = "w = Constant <value = float[3,1] {0.0, 0.0, 0.0}> ()\n b = Constant <value_float = 0.0> ()"
STORAGE = {
    "constant nodes": (
        f"g (float[N,3] x) => (float[N,1] y) {{ {CONSTANT}\n p = MatMul(x, w)\n y = Add(p, b) }}",
        "w b",
    ),
    "local function": (
        f"""g (float[N,3] x) => (float[N,1] y) {{ y = local.dense(x) }}
        <domain: "local", opset_import: ["": 21]>
        dense (a) => (r) {{ {CONSTANT}\n p = MatMul(a, w)\n r = Add(p, b) }}""",
        "dense.w dense.b",
    ),
    "branches": (
        f"""g (float[N,3] x) => (float[N,1] y) {{
            yes = Constant <value = bool {{1}}> ()
            y = If(yes) <then_branch = t () => (float[N,1] r) {{ {CONSTANT}\n p = MatMul(x, w)\n r = Add(p, b) }},
                         else_branch = e () => (float[N,1] r) {{ {CONSTANT}\n p = MatMul(x, w)\n r = Add(p, b) }}>
        }}""",
        "w b w#2 b#2",
    ),
    "attributes": (
        """g (float[N,3] x) => (float[N,1] y) {
            y = ai.onnx.ml.LinearRegressor <coefficients = [0.0, 0.0, 0.0], intercepts = [0.0]> (x) }""",
        "LinearRegressor.coefficients LinearRegressor.intercepts",
    ),
    "inputs with defaults": (
        """g (float[N,3] x, float[3,1] w = {0, 0, 0}, float[1] b = {0}) => (float[N,1] y) {
            p = MatMul(x, w)\n y = Add(p, b) }""",
        "w b",
    ),
}


@pytest.mark.parametrize("kind", STORAGE)
def test_each_kind_of_storage_trains_and_only_its_values_change(kind):
    (text, names), (x, y) = STORAGE[kind], regression_data()
    model = parse(text)
    before = model.SerializeToString()
    fitted = regressor(model, optimizer="sgd", learning_rate=0.2, max_iter=15).fit(x, y)
    tuned = fitted.get_trained_onnx()
    assert list(fitted.trained_coef_) == names.split()
    assert fitted.score(x, y) > 0.99
    assert model.SerializeToString() == before
    assert without_floats(tuned) == without_floats(model)
    onnx.checker.check_model(tuned)
    np.testing.assert_allclose(run_onnxruntime(tuned, {"x": x})[0][:, 0], fitted.predict(x), atol=1e-5)


def test_the_tuned_model_differs_in_no_byte_but_those_of_the_trained_weight():
    model = onnx.load(CASES / "exports/ridge_double/model.onnx")
    tuned = regressor(model, weights_to_train="intercept").fit(normal(9, 10), normal(9)).get_trained_onnx()
    assert tuned != model
    tuned.graph.initializer[1].CopyFrom(model.graph.initializer[1])
    assert tuned.SerializeToString() == model.SerializeToString()


def test_a_model_with_external_data(tmp_path):
    onnx.save(linear_model(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    x, y = regression_data()
    fitted = pickle.loads(pickle.dumps(regressor(tmp_path / "m.onnx").fit(x, y)))
    regressor(tmp_path / "m.onnx").fit(x, y).save_onnx(tmp_path / "tuned.onnx")
    for tuned in (fitted.get_trained_onnx(), onnx.load(tmp_path / "tuned.onnx")):
        np.testing.assert_array_equal(initializers(tuned)["w"], regressor().fit(x, y).trained_coef_["w"])


def test_a_scaler_trains_when_it_is_named():
    model = parse(
        """g (float[N,3] x) => (float[N,1] y) {
            s = ai.onnx.ml.Scaler <offset = [0.0, 0.0, 0.0], scale = [1.0, 1.0, 1.0]> (x)
            y = ai.onnx.ml.LinearRegressor <coefficients = [1.0, 1.0, 1.0]> (s) }"""
    )
    fitted = regressor(model, weights_to_train="Scaler.*", learning_rate=0.1, max_iter=60).fit(*regression_data())
    np.testing.assert_allclose(fitted.trained_coef_["Scaler.scale"], [1, 2, -3], atol=0.1)


def test_patterns_choose_weights_and_pass_over_statistics():
    model = onnx.load(CASES / "exports/torch_cnn_legacy/model.onnx")
    shape = [size.dim_value or 4 for size in model.graph.input[0].type.tensor_type.shape.dim]
    x = normal(*shape)
    fitted = regressor(model, weights_to_train=["2.*", "9.bias"], max_iter=1).fit(x, run(model, {"x": x})[0] + 1)
    old, new = initializers(model), initializers(fitted.get_trained_onnx())
    assert {name for name in old if not np.array_equal(old[name], new[name])} == {"2.weight", "2.bias", "9.bias"}


@pytest.mark.parametrize(
    ("wanted", "message"), [("z*", "No weight matches 'z\\*'.*'w', 'b'"), ([], "no weight"), (3, "3")]
)
def test_a_bad_choice_is_refused(wanted, message):
    with pytest.raises(TrainingError, match=message):
        regressor(weights_to_train=wanted).fit(*regression_data())


def test_a_weight_that_no_gradient_reaches_is_refused():
    model = parse("g (float[N,3] x) => (float[N,1] y) { p = MatMul(x, w)\n y = Floor(p) }", w=normal(3, 1))
    with pytest.raises(TrainingError, match="No gradient of the loss reaches 'w'"):
        regressor(model, weights_to_train=["w"]).fit(*regression_data())
    with pytest.raises(TrainingError, match=r"no weight to train.*does not reach the loss"):
        regressor(model).fit(*regression_data())


def test_splits_behind_a_trained_weight_are_refused():
    text = """g (float[N,3] x) => (float[N,1] y) {
        h = MatMul(x, w)
        t = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
            nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0],
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
            target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [1.0, 2.0]> (h)
        y = Add(h, t) }"""
    with pytest.raises(GradientError, match=r"TreeEnsembleRegressor.*splits have no gradient"):
        regressor(parse(text, w=normal(3, 1))).fit(*regression_data())


def test_weights_go_into_another_graph_that_shares_their_names():
    fitted = regressor().fit(*regression_data())
    other = parse("g (float[3] v) => (float[1] r) { r = MatMul(v, w) }", w=np.zeros((3, 1)).astype(np.float32))
    np.testing.assert_array_equal(initializers(fitted.get_trained_onnx(other))["w"], fitted.trained_coef_["w"])
    with pytest.raises(TrainingError, match=r"'w' has shape \[3\] in the model"):
        fitted.get_trained_onnx(parse("g (float[3] v) => (float r) { r = MatMul(v, w) }", w=normal(3)))
    with pytest.raises(TrainingError, match="no weight named 'w', 'b'"):
        fitted.get_trained_onnx(parse("g (float[3] v) => (float[3] r) { r = Neg(v) }"))


def test_half_precision_weights_are_trained_in_single_precision_and_stored_as_they_were():
    x, y = regression_data()
    fitted = regressor(linear_model(np.float16), learning_rate=0.1, max_iter=40).fit(x, y)
    assert fitted.score(x, y) > 0.99
    assert fitted.trained_coef_["w"].dtype == np.float32
    assert initializers(fitted.get_trained_onnx())["w"].dtype == np.float16


@pytest.mark.parametrize(("stored", "role"), [([0, -100, -100], "mask"), ([0, -150, -300], "bias")])
def test_the_mask_of_swins_windows_is_left_out(stored, role):
    text = "g (float[N,3] x) => (float[N,3] y) { h = MatMul(x, w)  z = Add(h, stored)  y = Softmax(z) }"
    assert roles(parse(text, w=normal(3, 3), stored=np.float32(stored)))["stored"] == role


def test_a_table_of_biases_by_distance_is_trained_behind_a_mask():
    text = """g (float[N,3,2] x, bool[N,3,1] shown) => (float[N,3,2] y) {
        biases = Gather(table, distances)  masked = Where(shown, biases, fill)
        h = MatMul(x, w)  z = Add(h, masked)  y = Softmax<axis=1>(z) }"""
    found = roles(parse(text, w=normal(2, 2), table=normal(4, 2), fill=normal(3, 2), distances=np.array([0, 1, 1])))
    assert (found["table"], found["fill"]) == ("weight", "setting or stored data")


@pytest.mark.parametrize(
    ("kinds", "trained"),
    [("bpp", ["head.w", "scale"]), ("ppb", ["features", "head.w"]), ("bbb", ["features", "head.w"])],
)
def test_pytorchs_notes_tell_parameters_from_buffers(kinds, trained):
    text = 'g (float[N,3] x) => (float[N,3] y) { h = MatMul(x, features)  z = MatMul(h, "head.w")  y = Mul(z, scale) }'
    model = parse(text, features=normal(3, 3), scale=np.float32(2), **{"head.w": normal(3, 3, seed=1)})
    for node, kind in zip(model.graph.node, kinds, strict=True):
        argument = f"%{kind}_{node.input[1].replace('.', '_')}"
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=f"%z = call_function[](args = (%h, {argument}))")
    assert sorted(weight.name for weight in list_weights(model) if weight.trained_by_default) == trained
