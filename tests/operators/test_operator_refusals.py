"""A node that cannot run on its inputs says which node it is, what it was given, and why."""

import numpy as np
import pytest

import onnxloom
from support.draws import int64, run_node
from support.models import parse, run

X, BYTES, HUGE = np.ones((2, 3), np.float32), np.uint8([1, 9]), 10**14
REFUSALS = [
    ("Add", [X, int64([1])], {}, "float32 and int64 differ"),
    ("Div", [int64([1]), int64([0])], {}, "divided by zero"),
    ("BitShift", [BYTES, BYTES], {"direction": "UP"}, "'UP' is not one of 'LEFT', 'RIGHT'"),
    ("Cast", [np.array(["x\x1b"], object)], {"to": 1}, r"'x\x1b' is not a number"),
    ("BitCast", [X], {"to": 7}, "width"),
    ("ReduceSum", [X, int64([2])], {}, "axis 2 is out of range"),
    ("TopK", [X, int64([4])], {"n_outputs": 2}, "k is 4"),
    ("Reshape", [X, int64([4, -1])], {}, "6 elements do not fit"),
    ("Reshape", [X, int64([2, -3])], {}, "negative"),
    ("Squeeze", [X, int64([0])], {}, "size 2, not 1"),
    ("Concat", [X, X.T], {"axis": 0}, "equal except on axis 0"),
    ("Split", [X, int64([1, 1])], {"axis": 1, "n_outputs": 2}, "do not make up axis 1"),
    ("Slice", [X, *int64([[0], [1], [0], [0]])], {}, "step is 0"),
    ("Pad", [X, int64([1, 1])], {}, "need 4 pads"),
    ("Gather", [X, int64([2])], {}, "index 2 is out of bounds"),
    ("Gather", [X[:, :0], int64([2])], {}, "index 2 is out of bounds"),
    ("GatherND", [X, int64([[0, 3]])], {}, "index 3 is out of bounds for axis 1"),
    ("ScatterElements", [X, int64([[-3]]), X[:1, :1]], {}, "index -3 is out of bounds"),
    ("ScatterND", [X, int64([[0]]), X], {}, "shape [1, 3]"),
    ("Gemm", [X, X.T, X], {}, "does not broadcast to [2, 2]"),
    ("Range", list(int64([0, 5, 0])), {}, "steps of 0"),
    ("QuantizeLinear", [X, np.float32([1, 2])], {}, "shape [3]"),
    ("Pack", [BYTES], {"bits": 3}, "9 is not below 8"),
    ("Unpack", [BYTES, int64(HUGE)], {"bits": 3}, "do not hold"),
    ("Dropout", [X, np.float32(1), True], {}, "less than 1"),
    ("Expand", [X, int64([HUGE, 1, 1])], {}, "too large"),
    ("Tile", [X, int64([HUGE, 1])], {}, "too large"),
    ("Pad", [X, int64([HUGE, 0, 0, 0])], {}, "too large"),
    ("Range", list(int64([0, HUGE, 1])), {}, "too large"),
    ("OneHot", [int64([0]), int64(HUGE), int64([0, 1])], {}, "too large"),
    ("RandomNormal", [], {"shape": [HUGE]}, "too large"),
    ("Multinomial", [X], {"sample_size": HUGE}, "too large"),
]


@pytest.mark.parametrize(("op_type", "inputs", "options", "cause"), REFUSALS, ids=[row[0] for row in REFUSALS])
def test_refusal_names_its_cause(op_type, inputs, options, cause):
    with pytest.raises(onnxloom.RunError) as refusal:
        run_node(op_type, *inputs, opset=29, **options)
    assert cause in str(refusal.value)
    assert refusal.value.operator == op_type


def test_whole_message():
    model = parse("g (float[2,3] a, float[M,N] b) => (y) { [dense] y = MatMul(a, b) }")
    with pytest.raises(onnxloom.RunError) as refusal:
        run(model, {"a": X, "b": X})
    assert str(refusal.value) == (
        "The MatMul node 'dense' needs M = 3, but the feeds have M = 2 (axis 0 of 'b'). "
        "MatMul node 'dense' failed on float32[2,3], float32[2,3]: cannot multiply 3 columns against 2 rows."
    )
    assert isinstance(refusal.value, onnxloom.FeedError) and isinstance(refusal.value, onnxloom.ShapeError)
