"""Inferred shapes and constraints against real runs of random graphs."""

from collections import Counter

import numpy as np
import pytest

import onnxloom
from onnxloom.opset.prepare import prepare_model
from onnxloom.shapes.inference import infer_graph
from support.random_graphs import random_graph


def check_graph(seed):
    """Counts what was seen, so that the test can tell that it looked at enough."""
    graph, rng, seen = random_graph(seed), np.random.default_rng(seed), Counter()
    session = onnxloom.InferenceSession(graph.model, engine="numpy")
    shapes, internal = onnxloom.infer_shapes(graph.model), infer_graph(prepare_model(graph.model).graph)
    nearby = [graph.sizes | {name: size} for name in graph.sizes for size in (0, 1)]
    for sizes in (graph.sizes, *nearby, *(graph.random_sizes(rng) for _ in range(6))):
        feeds = graph.feeds(sizes, rng)
        violation = internal.violation({name: value.shape for name, value in feeds.items()})
        try:
            values = session.run(graph.names, feeds)
        except onnxloom.RunError:
            seen["failed"] += 1
            seen["foreseen"] += violation is not None
            continue
        assert violation is None, (seed, sizes)
        resolved = shapes.resolve(sizes)
        for name, value in zip(graph.names, values, strict=True):
            # The formula alone must be right, as must what `resolve` makes of it.
            formula = shapes[name].resolve(sizes)
            assert formula.is_compatible(value), (seed, sizes, name, shapes[name], value.shape)
            assert resolved[name].is_compatible(value), (seed, sizes, name, resolved[name], value.shape)
            if formula.array is not None and value.dtype.kind != "f":
                np.testing.assert_array_equal(formula.array, value, f"{seed} {sizes} {name}")
            seen["values"] += 1
            seen["exact"] += formula.shape == value.shape and formula.dtype is not None
        seen["empty"] += 0 in sizes.values()
    return seen


@pytest.mark.parametrize("first_seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in (40, 80))])
def test_no_shape_is_wrong_and_no_size_that_runs_is_refused(first_seed):
    seen = sum(map(check_graph, range(first_seed, first_seed + 40)), Counter())
    assert seen["empty"] > 20 and seen["failed"] > 20
    assert seen["exact"] > 0.9 * seen["values"]
    assert seen["foreseen"] > 0.8 * seen["failed"]
