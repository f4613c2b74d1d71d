"""Recurrent layers and an SVM's probabilities, which loop natively."""

import numpy as np
import onnx
import pytest

from support.cases import CASES, data_sets, feeds_of
from support.models import single_node
from support.native import check_native, normal


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "gates", "states", "attributes"),
    [("RNN", 1, 1, {}), ("GRU", 3, 1, {}), ("GRU", 3, 1, {"linear_before_reset": 1}), ("LSTM", 4, 2, {})],
)
def test_recurrent_layers(op_type, gates, states, attributes, direction):
    count, size = 1 + (direction == "bidirectional"), 19
    inputs = [normal(6, 3, 5), normal(count, gates * size, 5) / 3, normal(count, gates * size, size) / 5]
    if direction != "forward":
        inputs += [normal(count, 2 * gates * size), None, *(normal(count, 3, size, seed=s) for s in range(states))]
    options = {"n_outputs": 1 + states, "constants": [1, 2], "hidden_size": size, "direction": direction}
    check_native(*single_node(op_type, inputs, **options, **attributes))


def test_svm_probabilities_with_a_missing_value():
    folder = CASES / "exports" / "nusvc_proba"
    model = onnx.load(folder / "model.onnx")
    ((name, x),) = feeds_of(model, data_sets(folder)[0][0]).items()
    check_native(model, {name: x}, {name: np.where(np.arange(len(x))[:, None] == 1, np.float32("nan"), x)})
