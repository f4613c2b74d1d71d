"""Random operators. The planner gives each node its `stream`, which holds the seed and counts the draws."""

import os
from collections.abc import Sequence

import numpy as np

from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.model import PRIVATE
from onnxloom.kernels.cast import convert
from onnxloom.kernels.reduce import reduce_log_sum_exp
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widen
from onnxloom.limits import check_tensor_size
from onnxloom.opset.randomness import Stream
from onnxloom.values import DType, Tensor, dtype_name, is_float, single


@kernel("RunSeed", domain=PRIVATE)
def run_seed() -> Tensor:
    """What native code starts its own generator from."""
    return np.frombuffer(os.urandom(8), np.int64).reshape(())


def _float_type(code: int | None, like: Tensor | None) -> DType:
    dtype = like.dtype if like is not None and code is None else dtype_of(code or 0)
    if not is_float(dtype):
        raise ValueError(f"it draws floats, not {dtype_name(dtype)}")
    return dtype


@kernel("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Tensor | None = None,
    *,
    shape: Sequence[int],
    dtype: int | None,
    mean: float,
    scale: float,
    stream: Stream,
) -> Tensor:
    drawn = _float_type(dtype, like)
    sizes = check_tensor_size(shape if like is None else like.shape, drawn)
    return np.asarray(mean + scale * stream.next_generator().standard_normal(sizes), drawn)


@kernel("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Tensor | None = None, *, shape: Sequence[int], dtype: int | None, low: float, high: float, stream: Stream
) -> Tensor:
    drawn = _float_type(dtype, like)
    sizes = check_tensor_size(shape if like is None else like.shape, drawn)
    values = np.asarray(low + (high - low) * stream.next_generator().random(sizes), drawn)
    # Rounding must not reach the open end of the interval.
    return np.where(values == drawn.type(high), np.nextafter(drawn.type(high), drawn.type(low)), values)


@kernel("Bernoulli")
def bernoulli(chances: Tensor, *, dtype: int | None, stream: Stream) -> Tensor:
    drawn = stream.next_generator().random(chances.shape) < widen(chances)
    return drawn.astype(chances.dtype if dtype is None else dtype_of(dtype))


@kernel("Multinomial")
def multinomial(logits: Tensor, *, dtype: int, sample_size: int, stream: Stream) -> Tensor:
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError("it needs a matrix with a column for each class")
    logits = logits.astype(np.float64)
    chances = np.exp(logits - reduce_log_sum_exp(logits, (1,)))
    if not np.isfinite(chances).all():
        raise ValueError("a row of log-probabilities has no finite total")
    batch, classes = chances.shape
    draws = stream.next_generator().random(check_tensor_size((batch, sample_size), np.float64))
    # Row i covers the interval from i to i + 1, so that one search serves all rows.
    rows, totals = np.arange(batch)[:, None], chances.cumsum(1)
    ends = rows + totals / totals[:, -1:]
    found = np.searchsorted(ends.ravel(), np.minimum(rows + draws, np.nextafter(rows + 1.0, 0)), "right")
    return (found - rows * classes).astype(dtype_of(dtype))


@kernel("Dropout", since=10)
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None,
    stream: Stream,
    n_outputs: int,
) -> tuple[Tensor, ...]:
    if training is None or not single(training, "training mode"):
        return (x,) if n_outputs == 1 else (x, np.ones_like(x, bool))
    rate = 0.5 if ratio is None else float(single(ratio, "ratio"))
    if not 0 <= rate < 1:
        raise ValueError(f"the ratio must be at least 0 and less than 1, not {rate}")
    draw = stream.next_draw()
    # ONNX's test data fixes the first seeded draw as that of NumPy's older generator.
    generator = stream.generator(draw) if draw or seed is None else np.random.RandomState(seed % 2**32)
    kept = np.asarray(generator.random(x.shape) >= rate, like=x)
    return convert(widen(x) * kept * (1 / (1 - rate)), x.dtype), kept


@kernel("Dropout")
def dropout_with_float_mask(
    x: Tensor, *, ratio: float, is_test: int = 1, stream: Stream, n_outputs: int
) -> tuple[Tensor, ...]:
    y, *mask = dropout(x, ratio, np.array(not is_test), seed=None, stream=stream, n_outputs=n_outputs)
    return y, *(kept.astype(x.dtype) for kept in mask)
