"""The records and numbers that the fixed kernels share with their callers. Importing this does not import Numba."""

import numpy as np


def _record(dtype: type, *names: str) -> np.dtype[np.void]:
    return np.dtype([(name, dtype) for name in names], align=True)


FAN_OUT = 16
CATEGORIES_PER_BYTE = 8
RANKS_PER_BYTE = 255
# How the walk joins the leaves that it reaches. With ONE_WEIGHT the slots hold the weights of a single target.
ONE_WEIGHT, SUM, MIN, MAX = range(4)
WALKERS = 8
# TopK's scratch holds this many keys, which is twice its largest k.
MOST_GROUPS = 256

VOTE = np.dtype([("weight", np.float64), ("target", np.int32), ("is_last", np.int32)])
SEARCH = _record(np.int64, "column", "is_set", "first_bound", "n_bounds", "n_levels", "n_columns")
LANE_STEP = _record(
    np.uint32, "column", "low", "high", "out", "mask", "threshold", "offset", "low_threshold", "high_threshold"
)
LANE_TREE = _record(np.int32, "n_crowns", "n_steps", "result", "first_target", "n_targets", "n_values")
FOREST = _record(
    np.int64,
    *("n_trees", "n_targets", "tally", "walk_rows", "walk_items", "first_steps", "later_steps", "shift", "n_columns"),
    *("least_lane_rows", "n_searches", "n_lane_rows"),
    # Addresses of tables.
    *(
        "slots",
        "columns",
        "votes",
        "searches",
        "bounds",
        "steps",
        "trees",
        "values",
    ),
)
