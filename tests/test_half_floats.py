"""The pass that keeps float32 between the nodes of a 16-bit graph."""

from dataclasses import replace

import numpy as np
import pytest

import onnxloom
from onnxloom.opset.prepare import prepare_model
from onnxloom.passes.half_floats import with_wide_intermediates
from support.models import assert_same, parse

X = np.float16([300, -500, 0.1])
ROOT = "square = Mul(x, x)\n root = Sqrt(square)"


def session_of(nodes, engine):
    model = prepare_model(parse(f"g (float16[N] x, bool c) => (y) {{ {nodes} }}"))
    return onnxloom.InferenceSession(replace(model, graph=with_wide_intermediates(model.graph, 21)), engine=engine)


def test_a_square_does_not_overflow_and_every_value_keeps_its_type(engine):
    y, square = session_of(f"{ROOT}\n y = Neg(root)", engine).run(["y", "square"], {"x": X, "c": True})
    assert_same([y, square[:2]], [-np.abs(X), np.float16([np.inf] * 2)], 0, 0)


@pytest.mark.parametrize(
    ("cast", "rounds"),
    [("same = Cast<to = 10>(square)", False), ("wide = Cast<to = 1>(square)\n same = Cast<to = 10>(wide)", True)],
)
def test_only_a_cast_from_another_type_rounds(cast, rounds, engine):
    (y,) = session_of(f"square = Mul(x, x)\n {cast}\n y = Sqrt(same)", engine).run(None, {"x": X, "c": True})
    assert y.dtype == np.float16 and np.isinf(y[0]) == rounds


def test_the_nodes_of_a_body(engine):
    branches = f"then_branch = t () => (root) {{ {ROOT} }}, else_branch = e () => (same) {{ same = Identity(x) }}"
    assert_same(session_of(f"y = If<{branches}>(c)", engine).run(None, {"x": X, "c": True}), [np.abs(X)], 0, 0)
