"""The formulas of Reshape and Slice against their kernels, at every small size. Random graphs seldom get there."""

import itertools

import numpy as np

from onnxloom import Dim, ShapeError, ShapeResult
from onnxloom.dims import evaluate
from onnxloom.graph.builder import make_node
from onnxloom.kernels.movement import reshape, slice_
from onnxloom.shapes.inference import infer_node

N, M = Dim("N"), Dim("M")
SIZES = [{"N": n, "M": m} for n, m in itertools.product(range(4), repeat=2)]


def runs_that_agree(op_type, kernel, shape, *vectors):
    """The number of sizes at which the kernel runs. At each, the formula and the constraints must hold."""
    operands = [ShapeResult.tensor(np.int64, [len(vector)]).with_values(vector) for vector in vectors]
    node = make_node(op_type, "abcde"[: 1 + len(vectors)], "y", 21)
    try:
        (result,), constraints = infer_node(node, [ShapeResult.tensor(np.float32, shape), *operands])
    except ShapeError:
        result, constraints = None, []
    runs = 0
    for sizes in SIZES:
        concrete, *arguments = ([evaluate(size, sizes) for size in vector] for vector in (shape, *vectors))
        try:
            actual = kernel(np.empty(concrete), *arguments).shape
        except ValueError:
            continue
        assert result and result.resolve(sizes).shape == actual, (shape, vectors, sizes, result)
        assert all(constraint.holds(sizes) for constraint in constraints), (shape, vectors, sizes)
        runs += 1
    return runs


def test_reshape():
    targets = [t for rank in (2, 3) for t in itertools.product([N, M, N * M, 2 * N, 2, 0, -1], repeat=rank)]
    shapes = [(N, M, 2), (2, N * M), (M, 2, N)]
    assert sum(runs_that_agree("Reshape", reshape, shape, target) for shape in shapes for target in targets) > 2000


def test_slice():
    positions = [0, 2, -1, -2, M, -M, M - 2, N - 1, 2**63 - 1, -(2**63)]
    for start, end, step in itertools.product(positions, positions, [1, 2, -1, -2]):
        assert runs_that_agree("Slice", slice_, [N], [start], [end], [0], [step]) == len(SIZES)
