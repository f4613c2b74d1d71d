"""The records that the forest kernels read. A place in a table or in scratch memory is an offset, never an address."""

from collections.abc import Mapping

import numpy as np

from onnxloom.values import Tensor

_CACHE_LINE = 64


def _record(dtype: type, *names: str) -> np.dtype[np.void]:
    return np.dtype([(name, dtype) for name in names])


VOTE = np.dtype([("weight", np.float64), ("target", np.int32), ("is_last", np.int32)])
SEARCH = _record(np.uint32, "column", "first_bound", "last_level", "n_bounds", "n_levels", "first_mask")
TERM = _record(np.uint32, "source", "out", "is_first")
# To fit 16 bits, the places of cuts are in units of CUT_UNIT bytes.
STEP, CUT_UNIT = np.dtype([("test", np.uint32), ("start", np.uint16), ("stop", np.uint16), ("out", np.uint16)]), 8
GROUP = _record(np.uint32, "n_steps", "first_slab", "n_slabs")
FOREST = _record(
    np.int64,
    *("n_trees", "n_targets", "walk_rows", "walk_items", "first_steps", "n_columns"),
    # The walk of rows that have no NaN.
    *("plain_walk_rows", "n_plain_columns", "plain_column_mask"),
    *("least_block_rows", "n_searches", "n_terms", "n_plain_terms", "n_masks", "n_groups", "n_slabs"),
    # Where the tables start.
    *("slots", "columns", "votes", "searches", "bounds", "terms", "groups", "steps", "trees", "twigs", "values"),
)


def joined(fields: Mapping[str, int | Tensor]) -> Tensor:
    """The bytes of a FOREST record, and then of its tables. Each starts a cache line."""
    record = np.zeros(1, FOREST)
    starts, size = {}, FOREST.itemsize
    for name, field in fields.items():
        if isinstance(field, np.ndarray):
            record[name] = starts[name] = size + -size % _CACHE_LINE
            size = starts[name] + field.nbytes
        else:
            record[name] = field
    spacious = np.zeros(size + _CACHE_LINE, np.uint8)
    memory = spacious[-spacious.ctypes.data % _CACHE_LINE :][:size]
    for start, table in [(0, record), *((start, np.asarray(fields[name])) for name, start in starts.items())]:
        memory[start : start + table.nbytes] = table.reshape(-1).view(np.uint8)
    return memory
