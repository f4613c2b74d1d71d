"""Operators that read or write elements at given positions."""

import math

import numpy as np

from onnxloom.kernels.operands import check_same_dtype, chosen, zero_of
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widen
from onnxloom.limits import check_tensor_size
from onnxloom.opset.axes import positive_axis
from onnxloom.values import Tensor, dtype_name, single

_COMBINERS = {"none": None, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}


def _check_integers(indices: Tensor) -> None:
    if indices.dtype.kind not in "iu":
        raise ValueError(f"the indices must be integers, not {dtype_name(indices.dtype)}")


def _positions(indices: Tensor, size: int, axis: int) -> Tensor:
    """`indices` counted from the front, as int64."""
    _check_integers(indices)
    lowest, highest = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
    if lowest < -size or highest >= size:
        index = lowest if lowest < -size else highest
        raise ValueError(f"index {index} is out of bounds for axis {axis} with size {size}")
    indices = indices.astype(np.int64, copy=False)
    return indices % size if lowest < 0 else indices


@kernel("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = positive_axis(axis, x.ndim)
    _check_integers(indices)
    if x.size == 0 or not isinstance(x, np.ndarray):
        # Only NumPy checks the bounds itself, and only when it has elements to copy.
        indices = _positions(indices, x.shape[axis], axis)
    if indices.ndim == 0:
        return x[(slice(None),) * axis + (int(indices), ...)]
    # `take` would first copy all of a strided input.
    return x.take(indices, axis) if x.flags.c_contiguous else x[(slice(None),) * axis + (indices,)]


def _check_element_indices(x: Tensor, indices: Tensor, axis: int) -> None:
    others = (other for other in range(x.ndim) if other != axis)
    if indices.ndim != x.ndim or any(indices.shape[other] > x.shape[other] for other in others):
        raise ValueError(f"the indices must have the data's rank, and be no larger except on axis {axis}")


@kernel("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = positive_axis(axis, x.ndim)
    _check_element_indices(x, indices, axis)
    reached = tuple(slice(None if other == axis else size) for other, size in enumerate(indices.shape))
    return np.take_along_axis(x[reached], _positions(indices, x.shape[axis], axis), axis)


def _addressed_rows(x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, tuple[int, int], tuple[int, ...]]:
    """Sees `x` as a matrix with a row for each slice that a tuple can address.

    Gives the row of each tuple in `indices`, the matrix's shape, and the shape of all the addressed slices.
    """
    if not 0 <= batch_dims < indices.ndim or x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"the data and the indices must share {batch_dims} batch axes, and the indices have one more")
    depth = batch_dims + indices.shape[-1]
    if depth > x.ndim:
        raise ValueError(f"the indices address {depth} axes, and the data has {x.ndim}")
    rows = np.zeros_like(indices, np.int64, shape=indices.shape[:-1])
    if batch_dims:
        batches = np.arange(math.prod(x.shape[:batch_dims]), like=indices)
        rows += batches.reshape(x.shape[:batch_dims] + (1,) * (rows.ndim - batch_dims))
    for axis in range(batch_dims, depth):
        rows = rows * x.shape[axis] + _positions(indices[..., axis - batch_dims], x.shape[axis], axis)
    return rows.ravel(), (math.prod(x.shape[:depth]), math.prod(x.shape[depth:])), indices.shape[:-1] + x.shape[depth:]


@kernel("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows, matrix, shape = _addressed_rows(x, indices, batch_dims)
    return x.reshape(matrix).take(rows, 0).reshape(shape)


@kernel("Scatter", "ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    axis = positive_axis(axis, x.ndim)
    _check_element_indices(x, indices, axis)
    _check_updates(x, updates, indices.shape)
    places = _positions(indices, x.shape[axis], axis) * math.prod(x.shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis:
            steps = np.arange(size, like=indices) * math.prod(x.shape[other + 1 :])
            places += steps.reshape(size, *(1,) * (x.ndim - other - 1))
    return _scattered(x.ravel(), places.ravel(), updates.ravel(), reduction).reshape(x.shape)


@kernel("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    rows, (height, width), shape = _addressed_rows(x, indices, 0)
    _check_updates(x, updates, shape)
    if reduction == "none":
        return _scattered(x.reshape(height, width), rows, updates.reshape(len(rows), width), reduction).reshape(x.shape)
    # `ufunc.at` is fast on vectors only.
    places = rows[:, None] * width + np.arange(width, like=rows)
    return _scattered(x.ravel(), places.ravel(), updates.ravel(), reduction).reshape(x.shape)


def _check_updates(x: Tensor, updates: Tensor, shape: tuple[int, ...]) -> None:
    check_same_dtype(x, updates)
    if updates.shape != shape:
        raise ValueError(f"the updates must have shape {list(shape)}")


def _scattered(x: Tensor, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    combine = chosen(_COMBINERS, reduction, "reduction")
    if combine is None:
        result = x.copy()
        result[places] = updates
    elif reduction == "mean":
        result = _scattered_mean(x, places, updates)
    else:
        result = widen(x).copy()
        combine.at(result, places, widen(updates))
    return result.astype(x.dtype, copy=False)


def _scattered_mean(x: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    """A mean that exists is found even where the sum would overflow."""
    if x.dtype.kind in "bOc":
        raise ValueError(f"{dtype_name(x.dtype)} values have no mean")
    wide = {"i": np.int64, "u": np.uint64}.get(x.dtype.kind, np.float64)
    x, updates = x.astype(wide), updates.astype(wide)
    counts = (np.bincount(places, minlength=x.size) + 1).astype(wide)
    if wide is np.float64:
        mean = _scattered(x, places, updates, "add") / counts
        return np.where(np.isfinite(mean), mean, _scattered(x / counts, places, updates / counts[places], "add"))
    wholes = _scattered(x // counts, places, updates // counts[places], "add")
    return wholes + _scattered(x % counts, places, updates % counts[places], "add") // counts


@kernel("TensorScatter")
def tensor_scatter(cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str) -> Tensor:
    axis = positive_axis(axis, cache.ndim)
    batch, longest = len(cache), cache.shape[axis]
    if axis == 0 or update.ndim != cache.ndim or update.shape[axis] > longest:
        raise ValueError(f"the update must fit along axis {axis} of the cache, which may not be the batch axis")
    _check_updates(cache, update, (*cache.shape[:axis], update.shape[axis], *cache.shape[axis + 1 :]))
    starts = np.zeros(batch, np.int64) if starts is None else starts
    if starts.shape != (batch,):
        raise ValueError(f"write_indices must have shape [{batch}]")
    places = starts[:, None] + np.arange(update.shape[axis])
    if chosen({"linear": False, "circular": True}, mode, "mode"):
        places %= longest
    elif ((places < 0) | (places >= longest)).any():
        raise ValueError(f"the update is written outside the cache of length {longest}")
    result = cache.copy()
    result.swapaxes(1, axis)[np.arange(batch)[:, None], places] = update.swapaxes(1, axis)
    return result


@kernel("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, opset: int) -> Tensor:
    axis, classes = positive_axis(axis, indices.ndim + 1), int(single(depth, "depth"))
    if values.size != 2:
        raise ValueError("values must be a pair: off, then on")
    check_tensor_size((*indices.shape, classes), values.dtype)
    hot = np.expand_dims(indices.astype(np.int64), axis)
    if opset >= 11 and indices.dtype.kind != "u":
        hot = np.where(hot < 0, hot + classes, hot)
    pair = values.ravel()
    return np.where(hot == np.arange(classes, like=hot).reshape(-1, *(1,) * (indices.ndim - axis)), pair[1:], pair[:1])


@kernel("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return np.argwhere(x != zero_of(x.dtype)).T.astype(np.int64, order="C")


@kernel("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None) -> Tensor:
    if condition.ndim != 1:
        raise ValueError("the condition must have rank 1")
    return gather(x.ravel() if axis is None else x, np.flatnonzero(condition), axis=axis or 0)


@kernel("Unique")
def unique(x: Tensor, *, axis: int | None, sorted: int) -> tuple[Tensor, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, positive_axis(axis, x.ndim))
    keys = widen(x)
    if x.ndim > 1:
        # Ranks order the slices as their values do, and unlike strings they can be compared row by row.
        keys = np.moveaxis(np.unique(keys, return_inverse=True)[1].reshape(x.shape), axis, 0)
        keys = keys.reshape(len(keys), -1) if keys.size else np.zeros(len(keys))
    _, first, inverse, counts = np.unique(keys, True, True, True, axis=0 if keys.ndim > 1 else None)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), *(part.ravel().astype(np.int64) for part in (first, inverse, counts))


@kernel("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    if x.ndim < 2:
        raise ValueError("it needs an input of rank 2 or more")
    diagonal = 0 if k is None else single(k, "diagonal")
    offsets = np.arange(x.shape[-1], like=x) - np.arange(x.shape[-2], like=x)[:, None]
    zero = np.full_like(x, zero_of(x.dtype), shape=())
    return np.where(offsets >= diagonal if upper else offsets <= diagonal, x, zero)


@kernel("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    if x.ndim < 2 or {batch_axis, time_axis} != {0, 1}:
        raise ValueError("the batch axis and the time axis must be the first two of the input")
    batch, longest = x.shape[batch_axis], x.shape[time_axis]
    if lengths.shape != (batch,) or ((lengths < 0) | (lengths > longest)).any():
        raise ValueError(f"sequence_lens must hold {batch} lengths from 0 to {longest}")
    times = np.arange(longest, like=lengths)[:, None]
    sources = np.where(times < lengths, lengths - 1 - times, times)
    return x.swapaxes(0, time_axis)[sources, np.arange(batch, like=lengths)].swapaxes(0, time_axis)
