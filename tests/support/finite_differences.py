"""The one checker of gradients: central differences in float64, along random directions."""

import numpy as np
import onnx

import onnxloom

STEP = 1e-6


def is_real(value):
    return all(map(is_real, value)) if isinstance(value, list) else np.asarray(value).dtype.kind == "f"


def noise_like(value, rng):
    if isinstance(value, list):
        return [noise_like(item, rng) for item in value]
    return np.asarray(rng.normal(size=value.shape), value.dtype)


def _dot(first, second):
    if isinstance(first, list):
        return sum(_dot(a, b) for a, b in zip(first, second, strict=True))
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    return np.vdot(first, second)


def _moved(value, direction, step):
    if isinstance(value, list):
        return [_moved(item, along, step) for item, along in zip(value, direction, strict=True)]
    return np.asarray(value + step * direction)


def differentiated(model, feeds, wrt, of=None):
    """The checked gradient model of `of` (by default every float output), and its feeds with random seeds."""
    session = onnxloom.InferenceSession(model, engine="numpy")
    values = dict(zip([info.name for info in model.graph.output], session.run(None, feeds), strict=True))
    of = of or [name for name, value in values.items() if is_real(value)]
    result = onnxloom.gradient(model, wrt, of)
    rng = np.random.default_rng(1)
    names = [info.name for info in result.graph.input[-len(of) :]]
    return result, feeds | {seed: noise_like(values[name], rng) for seed, name in zip(names, of, strict=True)}, of


def check_gradient(model, feeds, wrt, of=None, order=1, tolerance=1e-6):
    """Asserts that derivatives up to `order` match finite differences, and that the model's outputs are kept."""
    result, seeded, of = differentiated(model, feeds, wrt, of)
    if all(info.type.HasField("sequence_type") or info.type.tensor_type.HasField("shape") for info in _ends(result)):
        onnx.checker.check_model(result)
    seeds = [name for name in seeded if name not in feeds]

    def forward(names, values):
        # In a new session, a seeded node draws the same numbers again.
        return onnxloom.InferenceSession(model, engine="numpy").run(names, values)

    outputs = onnxloom.InferenceSession(result, engine="numpy").run(None, seeded)
    for got, want in zip(outputs, forward(None, feeds), strict=False):
        for got_item, want_item in zip(got, want, strict=True) if isinstance(want, list) else [(got, want)]:
            np.testing.assert_allclose(got_item, want_item, rtol=tolerance, atol=1e-9, strict=True)
    rng = np.random.default_rng(2)
    for name, gradient in zip(wrt, outputs[-len(wrt) :], strict=True):
        direction = noise_like(feeds[name], rng)
        ahead, behind = (
            _dot(forward(of, feeds | {name: _moved(feeds[name], direction, step)}), [seeded[s] for s in seeds])
            for step in (STEP, -STEP)
        )
        slope = (ahead - behind) / (2 * STEP)
        np.testing.assert_allclose(
            _dot(gradient, direction), slope, rtol=10 * tolerance, atol=1e-7, err_msg=f"By {name}"
        )
    if order > 1:
        gradients = [info.name for info in result.graph.output[-len(wrt) :]]
        check_gradient(result, seeded, [*wrt, *seeds], gradients, order - 1, tolerance)


def _ends(model):
    return (*model.graph.input, *model.graph.output)
