"""scikit-learn's own estimator checks.

They choose the number of features, so these graphs pad or cut their input to a fixed width.
"""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

from onnxloom.estimators import OnnxClassifier, OnnxRegressor, OnnxTransformer
from support.models import parse

WIDTH = 32


def any_width_model(n_outputs):
    text = f"""g (double[N,F] x) => (double[N,{n_outputs}] y) {{
        padded = Pad(x, pads)\n cut = Slice(padded, zero, width, one)\n y = Gemm(cut, w, b) }}"""
    integers = {"pads": [0, 0, 0, WIDTH], "zero": [0], "width": [WIDTH], "one": [1]}
    return parse(text, w=np.zeros((WIDTH, n_outputs)), b=np.zeros(n_outputs), **integers).SerializeToString()


SETTINGS = {"learning_rate": 0.1, "max_iter": 8, "batch_size": 64, "engine": "numpy"}
FOUR_CLASSES = ("check_dtype_object", "check_estimator_sparse_array", "check_estimator_sparse_matrix")
CANNOT_MEET = {
    OnnxRegressor: {"check_regressor_multioutput": "it fits 5 targets, and the graph gives 1"},
    OnnxClassifier: {
        **dict.fromkeys(FOUR_CLASSES, "it fits 4 classes, and the graph scores 3"),
        "check_classifiers_classes": "it fits 2 classes and then 3, and a graph scores a fixed number",
        "check_classifiers_train": "it fits 2 classes and then 3, and a graph scores a fixed number",
    },
    OnnxTransformer: {},
}


@parametrize_with_checks(
    [
        OnnxRegressor(any_width_model(1), **SETTINGS),
        OnnxClassifier(any_width_model(3), **SETTINGS),
        OnnxTransformer(any_width_model(2), "cut", engine="numpy"),
    ],
    expected_failed_checks=lambda estimator: CANNOT_MEET[type(estimator)],
    xfail_strict=True,
)
@pytest.mark.thorough
def test_check(estimator, check):
    if "sample_weight_equivalence" in check.func.__name__:
        # A random share of repeated rows is not a random share of weighted rows.
        estimator = clone(estimator).set_params(early_stopping=False)
    check(estimator)


@pytest.mark.parametrize(
    ("name", "kind", "n_outputs"),
    [("check_regressor_multioutput", OnnxRegressor, 5), *((name, OnnxClassifier, 4) for name in FOUR_CLASSES)],
)
def test_check_with_a_graph_of_its_size(name, kind, n_outputs):
    getattr(estimator_checks, name)(kind.__name__, kind(any_width_model(n_outputs), **SETTINGS))
