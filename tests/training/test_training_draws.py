"""`random_state` seeds the random operators of a model."""

import numpy as np
import pytest
from scipy import stats

from onnxloom import InferenceSession
from onnxloom.estimators import OnnxClassifier
from onnxloom.opset.prepare import prepare_model
from onnxloom.training.fitting import stepper
from onnxloom.training.model.draws import with_fixed_draws
from support.models import parse
from support.training import assert_same_weights, class_data, classifier, normal, regressor

X, Y = class_data(60)
DROPOUT = "n = Dropout(a, ratio, on)"
ALL_KINDS = """dropped = Dropout <seed = 7> (a, ratio, on)
    noise = RandomNormalLike <scale = 0.1, seed = 1.0> (a)  shift = RandomUniform <shape = [6], high = 0.1> ()
    logits = MatMul(x, fixed)  chances = Sigmoid(logits)  gate = Bernoulli(chances)
    choice = Multinomial(logits)  chosen = Cast <to = 1> (choice)  n = Sum(dropped, noise, shift, gate, chosen)"""
IN_A_LOOP = """n = Loop(twice, on, a) <body = step (int64 turn, bool going, float[N,6] h) => (bool more, float[N,6] d) {
    more = Identity(going)  d = Dropout(h, ratio, on) }>"""
STORED = {"ratio": np.float32(0.3), "on": np.array(True), "twice": np.array(2)}


def network(nodes):
    text = f"g (float[N,3] x) => (float[N,3] y) {{ a = MatMul(x, first)\n {nodes}\n y = MatMul(n, last) }}"
    return parse(text, first=normal(3, 6), last=normal(6, 3) / 4, fixed=normal(3, 6, seed=1), **STORED)


def drawn(nodes, **stored):
    model = prepare_model(parse(f"g () => (float[?,?] y) {{ {nodes} }}", **STORED, **stored))
    return InferenceSession(with_fixed_draws(model), engine="numpy").run(None, {})[0]


@pytest.mark.parametrize("nodes", [DROPOUT, ALL_KINDS, IN_A_LOOP], ids=["dropout", "all kinds", "in a loop"])
def test_a_default_fit_repeats_and_resumes(nodes, tmp_path):
    def fitted(max_iter, checkpoint=None, resume_from=None):
        estimator = OnnxClassifier(network(nodes), max_iter=max_iter, random_state=0, engine="numpy")
        return estimator.set_params(checkpoint=checkpoint).fit(X, Y, resume_from=resume_from)

    whole, path = fitted(4), tmp_path / "run.ckpt"
    fitted(2, checkpoint=path)
    resumed = fitted(4, resume_from=path)
    assert_same_weights(resumed, whole)
    assert (resumed.loss_curve_, resumed.validation_loss_curve_) == (whole.loss_curve_, whole.validation_loss_curve_)


def test_a_new_head_on_a_noisy_encoder_repeats():
    first, second = (classifier(network(ALL_KINDS), head="mean", max_iter=1).fit(X, Y) for _ in range(2))
    assert_same_weights(first, second)


@pytest.mark.parametrize("largest_scanned", [0, 10**6], ids=["in place", "scanned"])
def test_every_engine_and_device_draws_the_same(monkeypatch, largest_scanned, gpu):
    monkeypatch.setattr(stepper, "_LARGEST_SCANNED", largest_scanned)
    plain = classifier(network(ALL_KINDS)).fit(X, Y)
    for params in ({"device": "cuda"}, {"engine": "compiled", "threads": 1}, {"engine": "compiled", "threads": 2}):
        other = classifier(network(ALL_KINDS), **params).fit(X, Y)
        np.testing.assert_allclose(other.loss_curve_, plain.loss_curve_, rtol=1e-5)
    if not largest_scanned:
        assert all(event.kernel.startswith("native:") for event in other.profile_step(X, Y, runs=1).events)


@pytest.mark.parametrize("attributes", ["", "<seed = 7>"])
def test_each_step_and_each_random_state_has_a_mask_of_its_own(attributes):
    text = f"g (float[N,64] x) => (float[N,1] y) {{ n = Dropout {attributes} (x, ratio, on)  y = MatMul(n, w) }}"
    model, masks = parse(text, w=np.zeros((64, 1), np.float32), **STORED), set()
    for seed in (0, 1):
        estimator, before = regressor(model, optimizer="sgd", random_state=seed), np.zeros((64, 1))
        for _ in range(3):
            after = estimator.partial_fit(np.ones((1, 64), np.float32), [1.0]).trained_coef_["w"].copy()
            masks.add((after != before).tobytes())
            before = after
    assert len(masks) == 6


@pytest.mark.parametrize(
    ("node", "law"),
    [
        ("RandomUniform <shape = [100, 100], low = -1.0, high = 3.0> ()", stats.uniform(-1, 4)),
        ("RandomNormal <shape = [100, 100], mean = 2.0, scale = 3.0> ()", stats.norm(2, 3)),
    ],
)
def test_floats_follow_their_law_and_two_nodes_are_independent(node, law):
    first, second = drawn(f"a = {node}  b = {node}  y = Concat <axis = 0> (a, b)").reshape(2, -1)
    assert stats.kstest(first, law.cdf).pvalue > 0.001
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:], second[:-1]]) - np.eye(4)).max() < 0.04


@pytest.mark.parametrize(
    ("nodes", "given", "shares"),
    [
        ("y = Dropout(given, ratio, on)", np.full((100, 100), 0.7), [0.3, 0.7]),
        ("y = Bernoulli(given)", np.full((100, 100), 0.2), [0.8, 0.2]),
        (
            "c = Multinomial <sample_size = 10000> (given)  y = Cast <to = 1> (c)",
            np.array([[0, -np.inf, np.log(3), -np.inf]]),
            [0.25, 0, 0.75],
        ),
    ],
)
def test_choices_have_their_chances(nodes, given, shares):
    values = drawn(nodes, given=given.astype(np.float32)).ravel()
    np.testing.assert_allclose(values, values.round(), atol=1e-6)
    np.testing.assert_allclose(np.bincount(values.round().astype(int)) / values.size, shares, atol=0.02)


@pytest.mark.parametrize(
    "nodes",
    [
        """y = Loop(twice, on) <body = b (int64 turn, bool going) => (bool more, float[8] r) {
            more = Identity(going)  r = RandomUniform <shape = [8]> () }>""",
        """y = Scan <num_scan_inputs = 1, scan_input_axes = [1], body = b (float[8] e) => (float[8] r) {
            r = RandomUniformLike(e) }> (given)""",
        """s = SplitToSequence <axis = 1, keepdims = 0> (given)
            m = SequenceMap <body = b (float[8] e) => (float[8] r) { r = RandomUniformLike(e) }> (s)
            y = ConcatFromSequence <axis = 0, new_axis = 1> (m)""",
    ],
    ids=["Loop", "Scan", "SequenceMap"],
)
def test_each_turn_of_a_loop_draws_anew(nodes):
    values, again = (drawn(nodes, given=np.zeros((8, 2), np.float32)) for _ in range(2))
    assert values.shape == (2, 8) and len(np.unique(values)) == 16 and np.array_equal(values, again)
