"""The compiled engine and wheels against NumPy on random graphs, at sizes around those of vectors and tiles."""

import numpy as np
import pytest

import onnxloom
from support.models import assert_same
from support.native import is_native
from support.random_graphs import random_graph
from support.shipped import shipped_package

SIZES = (1, 2, 3, 7, 16, 17, 33)


def outcome(session, feeds):
    try:
        return session.run(None, feeds)
    except onnxloom.OnnxLoomError as error:
        return str(error)


def assert_close(got, want):
    for got_item, want_item in zip(got, want, strict=True):
        scale = np.abs(want_item[np.isfinite(want_item)]).max(initial=1) if want_item.dtype.kind == "f" else 1
        assert_same(got_item, want_item, 1e-4, 1e-5 * scale)


def check_graph(seed, folder):
    graph, rng = random_graph(seed, steps=8, portable=seed % 4 > 0), np.random.default_rng(seed)
    compiled, plain = (onnxloom.InferenceSession(graph.model, engine=engine) for engine in ("compiled", "numpy"))
    package = shipped_package(graph.model, folder / str(seed)) if seed % 4 == 1 else None
    for sizes in (graph.sizes, graph.random_sizes(rng), *(graph.random_sizes(rng, SIZES) for _ in range(2))):
        feeds = graph.feeds(sizes, rng)
        got, want = outcome(compiled, feeds), outcome(plain, feeds)
        if isinstance(want, str):
            assert got == want, f"seed {seed} at {sizes}"
            if package:
                with pytest.raises((package.RunError, package.FeedError)):
                    package.InferenceSession().run(None, feeds)
            continue
        assert is_native(compiled, feeds), f"seed {seed} at {sizes}"
        assert_close(got, want)
        if package:
            assert_close(package.InferenceSession().run(None, feeds), want)


@pytest.mark.parametrize("first_seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in (20, 40))])
def test_answers_and_errors_are_those_of_the_numpy_engine(first_seed, tmp_path):
    for seed in range(first_seed, first_seed + 20):
        check_graph(seed, tmp_path)
