"""check_precision, against the source libraries' own answers."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.datasets import load_diabetes
from sklearn.ensemble import RandomForestClassifier
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import onnxloom
from support.cases import CASES
from support.inspection import case_model, scaled_tree
from support.models import parse, run


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("seed", "unit"), [(0, 1.0), (1, 1.0), (2, 10.0), (3, 0.3)])
def test_every_wrong_row_of_a_scaled_tree_is_found_and_explained(seed, unit, dtype):
    model, x, answers = scaled_tree(seed, unit)
    got = run(model, {"X": x})[0][:, 0]
    wrong = set(np.flatnonzero(abs(got - answers) > 0.01).tolist())
    report = onnxloom.check_precision(model, {"X": x.astype(dtype)})
    assert wrong and wrong <= set(report.rows) and len(report.rows) <= 10
    rules = onnxloom.to_text(model, tree=0)
    for finding in report.findings:
        assert finding.value == pytest.approx(finding.threshold, abs=1e-5)
        assert finding.prediction == got[finding.row] != finding.other_prediction
        assert f"[{finding.feature}] <= {np.float32(finding.threshold)!s}:  # split {finding.split}\n" in rules
    for row in wrong:
        assert pytest.approx(answers[row]) in [f.other_prediction for f in report.findings if f.row == row]


def test_a_forest_of_classes_behind_a_zipmap():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    pipeline = make_pipeline(StandardScaler(), RandomForestClassifier(8, random_state=0)).fit(x[:300], y[:300] > 140)
    model, x = to_onnx(pipeline, x[:1].astype(np.float32), target_opset=18), x[300:]
    got = np.array([row[1] for row in run(model, {"X": x})[1]])
    wrong = set(np.flatnonzero(abs(got - pipeline.predict_proba(x)[:, 1]) > 0.01).tolist())
    rows = onnxloom.check_precision(model, {"X": x}).rows
    assert wrong and wrong <= set(rows) and len(rows) < len(x) / 3


def gaussian_process(length_scale, noise):
    x, y = load_diabetes(return_X_y=True)
    process = GaussianProcessRegressor(RBF(length_scale), alpha=noise, optimizer=None).fit(x[:100], y[:100])
    return to_onnx(process, x[:1].astype(np.float32), target_opset=18), x[400:], process.predict(x[400:])


def test_an_ill_conditioned_gaussian_process_is_traced_to_its_product():
    model, x, answers = gaussian_process(1.0, 1e-6)
    wrong = np.flatnonzero(abs(run(model, {"X": x})[0][:, 0] / answers - 1) > 1e-3).tolist()
    report = onnxloom.check_precision(model, {"X": x.astype(np.float32)})
    assert wrong and set(wrong) <= set(report.rows)
    assert {finding.operator for finding in report.findings} == {"MatMul"}
    assert all(finding.error_after > 1000 * finding.error_before for finding in report.findings)
    assert "The error grows in MatMul node" in str(report)


def test_a_well_conditioned_one_names_no_row():
    model, x, _ = gaussian_process(0.2, 1.0)
    assert onnxloom.check_precision(model, {"X": x}).rows == []


def test_only_the_row_that_cancels_is_named():
    model = parse("g (float[N] x) => (float[N] y) { [near] d = Sub(x, c) y = Reciprocal(d) }", c=np.float32(0.1))
    (finding,) = onnxloom.check_precision(model, {"x": np.float32([0.3, 0.100001, 0.7])}).findings
    assert (finding.row, finding.node) == (1, "near")


@pytest.mark.parametrize("name", ["xgb_binary_nan", "xgb_multiclass", "columns_onehot_logreg", "torch_lstm_legacy"])
def test_exports_that_match_their_source_name_no_row(name):
    model, feeds, _ = case_model(CASES / "exports" / name)
    assert onnxloom.check_precision(model, feeds).ok


def test_no_rows_and_random_numbers():
    model, x, _ = scaled_tree()
    assert onnxloom.check_precision(model, {"X": x[:0]}).rows == []
    with pytest.raises(onnxloom.ModelError, match="random numbers"):
        onnxloom.check_precision(parse("g (float[1] x) => (float[1] y) { y = RandomNormalLike(x) }"), {"x": [1]})
