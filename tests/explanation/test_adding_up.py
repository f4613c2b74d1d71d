"""Every explanation adds up to what the model answers for the row, whatever the background suggests of it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import onnxloom
from onnxloom import Explainer, RunError
from onnxloom.explanation import owners
from support.cases import CASES, data_sets
from support.models import parse
from support.shapley import brute_force

pytestmark = pytest.mark.filterwarnings("ignore:Some rows")

CONSTANTS = {"zero": np.float32(0), "flat": np.array([-1]), "one": np.array([1]), "w": np.float32([[1], [-2], [3]])}
COUNTING = "p = Greater(x, zero) f = Reshape(p, flat) {} c = Cast <to = 1> (n) s = ReduceSum(x, one) y = Add(s, c)"
BODIES = {
    "size": COUNTING.format("at = NonZero(f) n = Size(at)"),
    "shape": COUNTING.format("v = Reshape(x, flat) at = Compress(v, f) n = Shape(at)"),
    "selection": "p = Greater(x, zero) f = Reshape(p, flat) v = Reshape(x, flat) at = Compress(v, f) "
    "c = ReduceSum(at) s = MatMul(x, w) y = Add(s, c)",
    "maximum of the batch": "r = Relu(x) c = ReduceMax(r) s = MatMul(x, w) y = Add(s, c)",
    "dynamic quantization": "q, scale, z = DynamicQuantizeLinear(x) d = DequantizeLinear(q, scale, z) y = MatMul(d, w)",
}
ROWS = np.float32([[1, 1, 1], [2.3, -1, 0.7], [-1, -40, -3]])


def session_of(body, batch="N", engine="numpy"):
    model = parse(f"g (float[{batch}, 3] x) => (float[{batch}, 1] y) {{ {body} }}", **CONSTANTS)
    return onnxloom.InferenceSession(model, engine=engine)


def check(session, background, explainer):
    def alone(feeds):
        return np.concatenate([session.run(None, {"x": row[None]})[0] for row in feeds["x"]])

    explanation = explainer(ROWS)
    np.testing.assert_allclose(explanation.predictions, alone({"x": ROWS}).ravel(), atol=1e-4)
    wanted = brute_force(alone, {"x": ROWS}, {"x": background})
    np.testing.assert_allclose(explanation.values, wanted[..., 0], atol=1e-4)
    return explanation


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.parametrize("background", [-np.ones((4, 3), np.float32), ROWS[::-1] / 3], ids=["alike", "varied"])
@pytest.mark.parametrize("name", BODIES)
def test_values_are_those_of_each_row_alone(name, background, batch):
    session = session_of(BODIES[name], batch)
    check(session, background, pickle.loads(pickle.dumps(Explainer(session, background))))


def test_a_size_that_depends_on_the_values_is_not_called_exact(engine):
    explainer = Explainer(session_of(BODIES["size"], 1, engine), -np.ones((4, 3), np.float32))
    assert explainer.method == "enumerated" and explainer(ROWS[:1]).values.tolist() == [[3, 3, 3]]


def test_an_exact_method_that_a_row_disproves_gives_way(monkeypatch):
    monkeypatch.setattr(owners, "sized_by_values", lambda graph: set())
    session, background = session_of(BODIES["size"], 1), -np.ones((4, 3), np.float32)
    explainer = Explainer(session, background)
    with pytest.warns(UserWarning, match="linear values did not add up .* enumerated instead"):
        assert check(session, background, explainer).method == "enumerated"


def test_large_terms_that_cancel_stay_exact():
    x = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32) + np.float32([3e4, 3e4, 1e4])
    assert Explainer(session_of("y = MatMul(x, w)"), x)(x).method == "linear"


def test_a_background_of_zeros_does_not_pass_for_a_logistic():
    session = session_of("z = MatMul(x, w) p = Sigmoid(z) u = Exp(zero) y = Sub(u, p)")
    background = np.zeros((1, 3), np.float32)
    assert check(session, background, Explainer(session, background)).scale == "output"


def test_a_model_that_draws_its_answer_is_refused():
    session = session_of("r = RandomNormalLike(x) n = Add(x, r) y = MatMul(n, w)")
    with pytest.raises(RunError, match="no values can add up to its answer"):
        Explainer(session, ROWS)(ROWS)


def test_words_beside_numbers_stay_exact():
    table = pd.DataFrame({"note": ["", "red red fox", "blue fox", "red"] * 2, "size": np.arange(8, dtype=np.float32)})
    front = make_column_transformer((TfidfVectorizer(), "note"), ("passthrough", ["size"]))
    pipeline = make_pipeline(front, Ridge()).fit(table, [1, 5, 2, 7, 2, 6, 3, 8])
    session = onnxloom.InferenceSession(to_onnx(pipeline, table[1:2]), engine="numpy")
    explanation = Explainer(session, table)(table)
    assert explanation.method == "linear"
    np.testing.assert_allclose(explanation.predictions, pipeline.predict(table), atol=1e-5)


def test_what_a_loop_reads_from_outside_counts():
    folder = CASES / "exports" / "torch_embedding_bag_legacy"
    session, x = onnxloom.InferenceSession(folder / "model.onnx", engine="numpy"), data_sets(folder)[0][0][0][:3]
    explainer = Explainer(session, x[:1])
    assert explainer.method == "enumerated" and "Loop" in explainer.why_not_exact
    np.testing.assert_allclose(explainer(x).predictions, session.run(None, {"x": x})[0], atol=1e-5)
