"""Tells fixed codes of positions, such as rotary and sinusoidal ones, from learned ones, such as Time2Vec."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from onnxloom.gradients import paths
from onnxloom.graph.model import Graph, Node
from onnxloom.values import Tensor, TensorType, is_float

# Past these, a sine is no longer the sine of a position.
_MIXING = ("MatMul", "FusedMatMul", "Gemm", "Einsum", "Conv", "Add", "Sub", "Sum", "Shape")
_ROTATING = ("RotaryEmbedding", "GroupQueryAttention")
# A code may keep its first rows for padding.
_TRIED_ROWS, _FEWEST_ROWS = slice(2, 34), 6


def frequencies(graph: Graph, nodes: Sequence[Node], fixed: Collection[str]) -> tuple[set[str], set[str]]:
    """Of the stored vectors that make angles with no matrix: those of a formula on positions, and the learned ones.

    `fixed` are the values that do not depend on the data.
    """
    dtypes = {info.name: info.type.dtype for info in graph.inputs if isinstance(info.type, TensorType)}
    floats = {name for name, dtype in dtypes.items() if dtype is None or is_float(dtype)}
    of_formula, learned = set[str](), set[str]()
    for wave in (node for node in nodes if node.is_op("Sin", "Cos")):
        sources = paths.upstream(nodes, wave.inputs)
        stored = {name: graph.constant(name) for name in sources & graph.initializers.keys()}
        if not all(value.size == max(value.shape, default=1) for value in stored.values()):
            continue
        vectors = {name: value for name, value in stored.items() if value.size > 1 and is_float(value.dtype)}
        is_rotary = bool(vectors) and _rotates(wave, nodes, fixed)
        regular = {name for name, value in vectors.items() if _follows_a_formula(value, is_rotary=is_rotary)}
        others = vectors.keys() - regular
        # A vector of one value, such as phases that start at zero, goes with the rest.
        if regular and all(len(_distinct(vectors[name])) < 2 for name in others):
            regular, others = set(vectors), set()
        learned |= others
        if floats.isdisjoint(sources - stored.keys()):
            of_formula |= regular
    return of_formula, learned - of_formula


def is_sinusoid_table(value: Tensor) -> bool:
    """Whether each column is a wave over the rows, as in a code of positions or in a rotary embedding's cache."""
    table = value.squeeze()
    if table.ndim != 2:
        return False
    return any(_are_waves(rows[_TRIED_ROWS].astype(np.float64), _rounding(value)) for rows in (table, table.T))


def _are_waves(rows: Tensor, rounding: float) -> bool:
    """In a wave, each value's two neighbours sum to the same multiple of it: twice the cosine of the frequency."""
    if len(rows) < _FEWEST_ROWS or not np.isfinite(rows).all():
        return False
    middle, sums = rows[1:-1], rows[:-2] + rows[2:]
    energies = (middle**2).sum(axis=0)
    multiples = (middle * sums).sum(axis=0) / np.where(energies > 0, energies, 1)
    # Constants, ramps and one-hot rows are no waves.
    swings = (energies > 0) & (np.abs(multiples) < 1.9)
    return bool(swings.any() and np.abs(sums - multiples * middle).max() <= 4 * rounding * np.abs(rows).max())


def _rounding(value: Tensor) -> float:
    """A model in float32 may have been stored in half precision before."""
    return 2.0**-8 if value.dtype.name == "bfloat16" else 2.0**-10


def _distinct(value: Tensor) -> Tensor:
    """In the order in which they first come. A partial rotary embedding has zeros for what it leaves alone."""
    numbers = value.ravel().astype(np.float64)
    numbers = numbers[numbers != 0]
    return numbers[np.sort(np.unique(numbers, return_index=True)[1])]


def _follows_a_formula(value: Tensor, *, is_rotary: bool) -> bool:
    numbers, rounding = _distinct(value), _rounding(value)
    if len(numbers) < 2 or not (np.isfinite(numbers).all() and (numbers > 0).all()):
        return False
    steps = np.diff(numbers)
    # Scalings for long contexts bend the progression, but keep its order.
    if is_rotary and ((steps < 0).all() or (steps > 0).all()):
        return True
    # Periods, such as those of a day and a week.
    if any(np.allclose(own, own.round(), rtol=1e-6, atol=0) for own in (numbers, 1 / numbers, 2 * math.pi / numbers)):
        return True
    is_arithmetic = np.ptp(steps) <= 4 * rounding * numbers.max() < np.abs(steps).min()
    logs = np.diff(np.log(numbers))
    return len(numbers) > 2 and bool(is_arithmetic or np.ptp(logs) <= 4 * rounding < np.abs(logs).min())


def _rotates(wave: Node, nodes: Sequence[Node], fixed: Collection[str]) -> bool:
    """Whether the sines multiply the data. Those that are features go into a layer, or are added."""
    waves = set(wave.outputs)
    for node in nodes:
        if waves.isdisjoint(node.inputs) or node.is_op(*_MIXING):
            continue
        has_data = any(name not in waves and name not in fixed for name in node.inputs)
        if node.op_type in _ROTATING or (node.is_op("Mul") and has_data):
            return True
        waves.update(node.outputs)
    return False
