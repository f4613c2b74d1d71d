"""The private operators of a training step give the gradients that standard nodes give on the NumPy engine."""

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.lowering import window_gradients
from onnxloom.gradients.sweep import differentiate
from onnxloom.graph.model import PRIVATE
from onnxloom.opset.prepare import prepare_model
from support.models import assert_same, run, single_node
from support.native import is_native, kernels_run, normal

# Tests that choose the tiles must not share executables.
pytestmark = pytest.mark.usefixtures("compilations")


def check(op_type, x, *others, open_axes=(0,), also=(), constants=(), threads=1, **attributes):
    """`also` has more inputs for the same code. Returns the kernels that ran."""
    model, feeds = single_node(op_type, [x, *others], constants=constants, **attributes)
    for axis in open_axes:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"S{axis}"
    private = differentiate(prepare_model(model), [*feeds], None, for_compiler=True)
    assert any(node.domain == PRIVATE for node in private.graph.nodes)
    standard = onnxloom.gradient(model, [*feeds])
    compiled = onnxloom.InferenceSession(private, engine="compiled", threads=threads)
    for given in (*also, x):
        own = feeds | {"x0": given}
        own["y0_grad"] = normal(*run(model, own)[0].shape, seed=1)
        want = run(standard, own)
        for got in (compiled.run(None, own), run(private, own)):
            for mine, right in zip(got, want, strict=True):
                assert_same(mine, right, rtol=0, atol=2e-5 * np.abs(right).max(initial=1))
    assert is_native(compiled, own)
    return kernels_run(compiled, own)


def test_a_strided_convolution():
    check("Conv", normal(2, 6, 7, 6), normal(10, 3, 3, 2), normal(10), strides=[2, 1], pads=[0, 1, 2, 1], group=2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((3, 3, 21, 20), (10, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        ((2, 20, 6, 7), (140, 20, 3, 3), {"strides": [2, 1], "pads": [0, 1, 2, 1]}),
        ((2, 170, 5, 6), (9, 170, 1, 1), {"strides": [2, 2]}),
        ((2, 20, 9, 8), (12, 5, 2, 3), {"group": 4, "dilations": [2, 3], "strides": [2, 2], "pads": [3, 1, 0, 4]}),
        ((2, 11, 8, 9), (11, 1, 3, 3), {"group": 11, "strides": [2, 1], "auto_pad": "SAME_LOWER"}),
        ((2, 3, 6, 5), (6, 1, 3, 3), {"group": 3}),
        ((5, 4, 900), (7, 4, 5), {"pads": [6, 0]}),
        ((2, 2, 4, 5, 4), (3, 2, 2, 3, 1), {"strides": [1, 3, 1], "pads": [1, 1, 0, 0, 1, 0]}),
    ],
    ids=["stem", "blocks", "pointwise", "grouped", "depthwise", "multiplier", "chunks", "volume"],
)
def test_convolutions(x, w, attributes):
    check("Conv", normal(*x), normal(*w), normal(w[0]), also=[normal(0, *x[1:])], **attributes)


@pytest.mark.thorough
@pytest.mark.parametrize("group", [1, 8])
def test_one_program_takes_any_size_of_image(group):
    others = [normal(1, 8, 1, 2), normal(3, 8, 4, 7)]
    w = normal(8, 8 // group, 3, 3)
    check("Conv", normal(2, 8, 9, 6), w, open_axes=(0, 2, 3), also=others, strides=[2, 2], pads=[1] * 4, group=group)


@pytest.mark.thorough
@pytest.mark.parametrize(("side", "pads"), [(2, [0, 1, 3, 0]), (3, [3, 2, 1, 1]), (4, [1, 1, 1, 1])])
def test_winograd_tiles(side, pads, monkeypatch):
    monkeypatch.setattr(window_gradients, "trained_tile_side", lambda *_: side)
    others = [normal(1, 19, 3, 2), normal(0, 19, 5, 5)]
    kernels = check("Conv", normal(2, 19, 9, 14), normal(32, 19, 3, 3), open_axes=(0, 2, 3), also=others, pads=pads)
    assert "native:tile transform" in kernels


@pytest.mark.thorough
@pytest.mark.parametrize("level", ["wide", "narrow"], indirect=True)
def test_other_widths_of_vector(level):
    kernels = check("Conv", normal(4, 35, 16, 16), normal(48, 35, 3, 3), open_axes=(), pads=[1] * 4, threads=2)
    assert {"native:tile transform", "native:outer products"} <= set(kernels)


@pytest.mark.thorough
def test_frozen_filters():
    check("Conv", normal(4, 32, 16, 16), normal(32, 32, 3, 3), constants=[1], pads=[1] * 4)


@pytest.mark.thorough
def test_transposed_convolution():
    attributes = {"strides": [2, 2], "pads": [1, 0, 1, 2], "output_padding": [1, 1]}
    check("ConvTranspose", normal(2, 6, 4, 5), normal(6, 5, 3, 2), normal(5), **attributes)


@pytest.mark.parametrize("op_type", ["MaxPool", pytest.param("AveragePool", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    "attributes",
    [
        pytest.param({"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}, marks=pytest.mark.thorough),
        {"kernel_shape": [2, 3], "strides": [3, 2], "dilations": [1, 2], "ceil_mode": 1},
    ],
    ids=["padded", "overhanging"],
)
def test_pools(op_type, attributes):
    # Whole numbers tie, and then the first pixel of a window gets its gradient.
    x, other = normal(2, 9, 8, 10).round(), normal(1, 9, 5, 7).round()
    check(op_type, x, open_axes=(0, 2, 3), also=[other], **attributes)
