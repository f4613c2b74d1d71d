"""Parameters that PyTorch's exporters store once because they are equal are trained apart."""

import pickle

import numpy as np
import pytest

from onnxloom.estimators import list_weights
from support.models import parse, run_onnxruntime
from support.training import class_data, classifier, initializers, normal

X, Y = class_data()
NETWORK = """g (float[N,3] x) => (float[N,3] y) {{ {}
    h = MatMul(x, w)
    first = BatchNormalization(h, "a.weight", "a.bias", {}, {})
    second = LayerNormalization(first, {}, {})
    t = Tanh(second)
    third = LayerNormalization(t, {}, {})
    y = MatMul(third, v) }}"""
ONES, ZEROS = np.ones(3, np.float32), np.zeros(3, np.float32)
STORED = {"w": normal(3, 3), "v": normal(3, 3, seed=1), "a.weight": ONES, "a.bias": ZEROS}
REPEATS = {"a.running_mean": "a.bias", "a.running_var": "a.weight", "b.weight": "a.weight", "b.bias": "a.bias"}
# The module b is called twice.
READ = [*REPEATS, "b.weight", "b.bias"]
APART = parse(
    NETWORK.format("", *(f'"{name}"' for name in READ)),
    **STORED,
    **{name: STORED[source] for name, source in REPEATS.items()},
)


def with_numbered_identities(model):
    for number, node in enumerate(node for node in model.graph.node if node.op_type == "Identity"):
        node.name = f"Identity_{number}"
    return model


def older_export():
    identities = " ".join(f'"{name}" = Identity("{source}")' for name, source in REPEATS.items())
    return with_numbered_identities(parse(NETWORK.format(identities, *(f'"{name}"' for name in READ)), **STORED))


def newer_export():
    model = parse(NETWORK.format("", *(f'"{REPEATS[name]}"' for name in READ)), **STORED)
    calls = {
        "BatchNormalization": ("a", "(%h, %p_a_weight, %p_a_bias, %b_a_running_mean, %b_a_running_var, 0.1, 1e-05)"),
        "LayerNormalization": ("b", "(%t, [3], %p_b_weight, %p_b_bias, 1e-05, False)"),
    }
    for node in (node for node in model.graph.node if node.op_type in calls):
        module, arguments = calls[node.op_type]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(["", module, "norm"]))
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=f"%norm = call_function[](args = {arguments})")
    return model


@pytest.mark.parametrize("export", [older_export, newer_export])
def test_equal_parameters_train_as_if_each_were_stored(export):
    assert set(list_weights(export())) == set(list_weights(APART))
    want = classifier(APART, learning_rate=0.05).fit(X, Y)
    fitted = pickle.loads(pickle.dumps(classifier(export(), learning_rate=0.05).fit(X, Y)))
    np.testing.assert_equal(fitted.trained_coef_, want.trained_coef_)
    for tuned in (fitted.get_trained_onnx(), fitted.get_trained_onnx(export())):
        np.testing.assert_equal(initializers(tuned), initializers(want.get_trained_onnx()))
        np.testing.assert_equal(run_onnxruntime(tuned, {"x": X}), run_onnxruntime(want.get_trained_onnx(), {"x": X}))


def test_a_run_of_format_2_goes_on_with_them_merged():
    state = classifier(parse(NETWORK.format("", *(f'"{REPEATS[n]}"' for n in READ)), **STORED)).fit(X, Y).get_state()
    resumed = classifier(older_export()).set_state(state | {"format": 2}).partial_fit(X, Y)
    assert resumed.trained_coef_.keys() == initializers(resumed.get_trained_onnx()).keys() == STORED.keys()


@pytest.mark.parametrize(("bias", "are_shared"), [("a.bias", True), ("b.bias", False)])
def test_a_layer_that_is_called_twice_is_one_weight_and_its_copy_another(bias, are_shared):
    text = f"""g (float[N,3] x) => (float[N,3] y) {{
        "onnx::MatMul_2" = Identity("onnx::MatMul_1")  "b.bias" = Identity("a.bias")
        p = MatMul(x, "onnx::MatMul_1")  h = Add("a.bias", p)
        q = MatMul(h, "onnx::MatMul_2")  y = Add("{bias}", q) }}"""
    model = with_numbered_identities(parse(text, **{"onnx::MatMul_1": normal(3, 3), "a.bias": normal(3)}))
    assert ("onnx::MatMul_2" not in classifier(model).fit(X, Y).trained_coef_) == are_shared


def test_the_ones_and_zeros_of_a_batch_norm_with_no_parameters_are_left_out():
    text = """g (float[N,3] x) => (float[N,3] y) {
        h = MatMul(x, w)  y = BatchNormalization(h, Constant_1, Constant_2, mean, variance) }"""
    model = parse(text, w=normal(3, 3), Constant_1=ONES, Constant_2=ZEROS, mean=ZEROS, variance=ONES)
    assert [weight.name for weight in list_weights(model) if weight.trained_by_default] == ["w"]
