"""The Gradient operator of the preview training domain."""

import numpy as np
import pytest
from onnx import helper

import onnxloom
from support.models import assert_same, parse, run

A, B = np.float32([1, 2, -3]), np.float32([0.5, 4, 2])
GRADIENT = "ai.onnx.preview.training.Gradient"


def model_of(nodes, outputs="d"):
    declared = ", ".join(f"float[3] {name}" for name in outputs.split())
    model = parse(f"g (float[3] a, float[3] b) => ({declared}) {{ {nodes} h = Mul (a, a) y = Mul (h, b) }}", 12)
    model.opset_import.append(helper.make_opsetid("ai.onnx.preview.training", 1))
    return model


@pytest.mark.parametrize("engine", ["numpy", "compiled"])
@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (f'd = {GRADIENT} <xs = ["a"], zs = ["b"], y = "y"> (a, b)', 2 * A * B),
        (f'"", d = {GRADIENT} <xs = ["a", "b"], y = "y"> (a, b)', A * A),
        (f'd = {GRADIENT} <xs = ["h"], zs = ["b"], y = "y"> (h, b)', B),
        (f'd = {GRADIENT} <xs = ["a"], zs = ["b"], y = "y"> (b, b)', 2 * B * B),
        (
            f'd = {GRADIENT} <xs = ["a"], zs = ["b"], y = "first"> (a, b) '
            f'first = {GRADIENT} <xs = ["a"], zs = ["b"], y = "y"> (a, b)',
            2 * B,
        ),
    ],
    ids=["plain", "omitted output", "inner value", "another point", "second order"],
)
def test_values(nodes, expected, engine):
    assert_same(run(model_of(nodes), {"a": A, "b": B}, engine), [expected])


def test_inner_values_shapes_and_further_gradients():
    model = model_of(f'd = {GRADIENT} <xs = ["a"], zs = ["b"], y = "y"> (a, b)')
    assert_same(onnxloom.InferenceSession(model, engine="numpy").run(["y"], {"a": A, "b": B}), [A * A * B])
    assert onnxloom.infer_shapes(model)["d"].shape == (3,)
    assert_same(run(onnxloom.gradient(model, ["b"], ["d"]), {"a": A, "b": B, "d_grad": B})[-1], 2 * A * B)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ('xs = ["a"], zs = ["b"], y = "missing"', "no value 'missing'"),
        ('xs = ["a"], y = "y"', "one input for each"),
        ('xs = ["a"], zs = ["b"], y = "d"', "its own result"),
    ],
)
def test_refusals(attributes, message):
    with pytest.raises(onnxloom.GradientError, match=message):
        onnxloom.InferenceSession(model_of(f"d = {GRADIENT} <{attributes}> (a, b)"), engine="numpy")
