"""Versions from before opset 7, which no oracle runs, mean what their successors mean."""

import numpy as np
import pytest

from support.models import assert_same, run, single_node
from support.networks import check_shapes

IMAGE = (2, 3, 4, 4)
RECURRENT = {"hidden_size": 2, "n_outputs": 2}


@pytest.mark.parametrize(
    ("op_type", "shapes", "both", "old", "new"),
    [
        ("BatchNormalization", [IMAGE, 3, 3, 3, 3], {}, {"is_test": 1, "consumed_inputs": [0, 0, 0, 1, 1]}, {}),
        ("InstanceNormalization", [IMAGE, 3, 3], {}, {"consumed_inputs": [0, 0, 0]}, {}),
        ("Conv", [IMAGE, (2, 3, 3, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 1]}, {}, {}),
        ("ConvTranspose", [IMAGE, (3, 2, 3, 3)], {"strides": [2, 1]}, {}, {}),
        ("AveragePool", [IMAGE], {"kernel_shape": [2, 2], "pads": [1] * 4}, {}, {}),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2]}, {}, {}),
        ("LpPool", [IMAGE], {"kernel_shape": [2, 2]}, {"p": 3.0}, {"p": 3}),
        ("GlobalLpPool", [IMAGE], {}, {"p": 3.0}, {"p": 3}),
        ("Upsample", [IMAGE], {}, {"height_scale": 2.0, "width_scale": 3.0}, {"scales": [1.0, 1.0, 2.0, 3.0]}),
        ("RNN", [(4, 2, 3), (1, 2, 3), (1, 2, 2)], RECURRENT, {"output_sequence": 1}, {}),
        ("GRU", [(4, 2, 3), (1, 6, 3), (1, 6, 2)], RECURRENT, {"output_sequence": 1}, {}),
        ("LSTM", [(4, 2, 3), (1, 8, 3), (1, 8, 2)], RECURRENT, {"output_sequence": 1}, {}),
    ],
)
def test_opset_1_agrees_with_opset_7(op_type, shapes, both, old, new):
    inputs = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    model, feeds = single_node(op_type, inputs, opset=1, **both, **old)
    results = run(model, feeds)
    assert_same(results, run(*single_node(op_type, inputs, opset=7, **both, **new)))
    check_shapes(model, feeds, results)
