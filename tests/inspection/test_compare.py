"""compare: two engines, two models, and saved answers."""

import sys

import numpy as np
import pytest

import onnxloom
from onnxloom.inspection.comparing.differences import gap_between
from support.cases import CASES
from support.inspection import case_model, loop_feeds, looping, scaled_tree
from support.models import parse

NUMPY = ("numpy", "numpy")


@pytest.mark.parametrize("name", ["torch_encoder_legacy", "knn_classifier_scan", "columns_onehot_logreg"])
def test_the_engines_agree_on_every_value(name):
    model, feeds, _ = case_model(CASES / "exports" / name)
    report = onnxloom.compare(model, feeds)
    assert report.ok and report.first_difference is None, report
    assert len(report.compared) == sum(len(node.output) for node in model.graph.node)


def test_text_compares_where_onnxruntimes_default_locale_is_missing():
    model = parse('g (string[N] x) => (string[N] y) { y = StringNormalizer<case_change_action = "LOWER">(x) }')
    assert onnxloom.compare(model, {"x": np.array(["Été", "ДА"], object)}).ok


def test_local_functions_reach_onnxruntime():
    model, feeds, _ = case_model(CASES / "corners/function_default_attribute")
    assert onnxloom.compare(model, feeds, engines=("numpy", "onnxruntime")).ok


@pytest.mark.parametrize("engines", [("compiled", "onnxruntime"), ["onnxruntime"]])
@pytest.mark.parametrize(("right", "wrong"), [("Softmax", "LogSoftmax"), ("Add", "Sub")])
def test_a_planted_node_is_found(right, wrong, engines):
    model, feeds, _ = case_model(CASES / "exports/torch_encoder_legacy")
    other, _, _ = case_model(CASES / "exports/torch_encoder_legacy")
    planted = [node for node in other.graph.node if node.op_type == right][-1]
    planted.op_type = wrong
    report = onnxloom.compare(model, feeds, other, engines)
    first = report.first_difference
    assert not report.ok and (first.node, first.operator, first.name) == (planted.name, right, planted.output[0])
    assert abs(first.values[0] - first.values[1]) == pytest.approx(first.max_absolute)
    assert planted.name in str(report)


def test_a_node_planted_inside_a_loop_is_found():
    first = onnxloom.compare(looping(), loop_feeds(2), looping("Add"), NUMPY).first_difference
    assert (first.node, first.name, first.max_absolute) == ("step", "loop[0]/t", 2)


def test_outputs_of_other_names_pair_by_position():
    model = parse("g (float[2] x) => (float[2] y) { h = Neg(x) y = Abs(h) }")
    other = parse("g (float[2] x) => (float[2] z) { h = Identity(x) z = Abs(h) }")
    assert [entry.name for entry in onnxloom.compare(model, {"x": [1, 2]}, other).differences] == ["h"]
    assert onnxloom.compare(model, {"x": [1, 2]}, other, outputs_only=True).ok


def test_saved_answers_name_the_wrong_rows():
    model, x, answers = scaled_tree()
    (got,) = onnxloom.InferenceSession(model, engine="numpy").run(None, {"X": x})
    wrong = np.flatnonzero(abs(got[:, 0] - answers) > 0.1).tolist()
    assert wrong and list(onnxloom.compare(model, {"X": x}, expected=answers).first_difference.rows) == wrong


def test_class_probabilities_compare_with_an_array():
    model, feeds, (labels, maps) = case_model(CASES / "exports/logreg_binary_zipmap")
    matrix = np.array([list(row.values()) for row in maps])
    assert onnxloom.compare(model, feeds, expected=[labels.astype(float), matrix]).ok
    assert not onnxloom.compare(model, feeds, expected=[labels, matrix[:, ::-1]]).ok


@pytest.mark.parametrize(
    ("first", "second", "agrees"),
    [
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([np.nan, 1], [1.0, 1], False),
        ([1.0, 1], [np.nan, 1], False),
        ([np.inf], [-np.inf], False),
        ([1e300], [np.inf], False),
        ([1e-5, 1, 1], [-1e-5, 1, 1], True),
        ([1.01, 1, -3e38], [1, 1, -3e38], False),
        ([2**62], [2**62 + 1], False),
        ([1], [1.0], False),
        ([[1.0]], [1.0], False),
        (["a"], ["b"], False),
        (np.float16([1.001]), np.float16([1]), True),
    ],
)
def test_what_counts_as_a_difference(first, second, agrees):
    gap = gap_between(np.array(first), np.array(second), None, 1e-6)
    assert gap.agrees is agrees


def test_sequences_and_maps():
    one, two = np.ones(2), np.ones(3)
    assert gap_between([one, two], [one, two * 2], None, 0).rows == (1,)
    assert "sequences of 1 and of 2" in gap_between([one], [one, one], None, 0).mismatch
    assert gap_between([{1: 0.2, 2: 0.8}], [{"2": 0.8, "1": 0.2}], None, 0).agrees
    assert not gap_between([{1: 0.2, 2: 0.8}], [{1: 0.2, 3: 0.8}], None, 0).agrees
    assert not gap_between(None, one, None, 0).agrees


def test_refusals(monkeypatch):
    model, feeds = looping(), loop_feeds(1)
    for options, message in (
        ({"engines": ("numpy", "gpu")}, "engines must be two of"),
        ({"other": model, "expected": [1]}, "not with both"),
        ({"expected": {"z": 1}}, "no value 'z'"),
        ({"expected": []}, "no expected answers"),
        ({"rtol": -1}, "zero or more"),
    ):
        with pytest.raises(onnxloom.OnnxLoomError, match=message):
            onnxloom.compare(model, feeds, **options)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(onnxloom.OnnxLoomError, match=r"onnxloom\[compare\]"):
        onnxloom.compare(model, feeds)


def test_tiny_outputs_of_the_wrong_sign_differ():
    text, feeds = "g (float[N] x) => (float[N] y) { y = Mul(x, w) }", {"x": np.float32([1, 2, 3])}
    model, negated, rounded = (parse(text, w=np.float32(w)) for w in (1e-8, -1e-8, 1.000001e-8))
    assert not onnxloom.compare(model, feeds, negated, NUMPY).ok
    assert not onnxloom.compare(model, feeds, engines=NUMPY, expected=[feeds["x"] * -1e-8]).ok
    assert onnxloom.compare(model, feeds, negated, NUMPY, atol=1e-6).ok
    assert onnxloom.compare(model, feeds, rounded, NUMPY).ok


def test_a_tiny_probability_may_be_rounded_to_zero():
    model = parse("g (float[N] x) => (float[N] y) { p = Sigmoid(x)\n y = Identity(p) }")
    assert onnxloom.compare(model, {"x": np.float32([-20])}, engines=NUMPY, expected=[np.float32([0])]).ok
