"""The kernel of every tree ensemble. Both ways add in float64 and in the trees' order, so they give the same sums."""

from typing import Any

import numpy as np

from onnxloom.compiler.fixed.lanes import lanes_function
from onnxloom.compiler.fixed.memory import Pointer, argument, pointer, record, tape_kernel
from onnxloom.compiler.fixed.walk import walk_function
from onnxloom.forests.records import FOREST


def forest_kernel(dtype: str, weight_dtype: str, block: int, chunk: int) -> Any:
    real = np.dtype(dtype).type
    score_block, walk = lanes_function(real, np.dtype(weight_dtype).type, block, chunk), walk_function(real)

    @tape_kernel
    def kernel(pairs: Pointer, frame: Pointer) -> int:
        rows, width, x = argument(pairs, frame, 0), argument(pairs, frame, 1), pointer(argument(pairs, frame, 2), real)
        scores, scratch = argument(pairs, frame, 3), argument(pairs, frame, 4)
        forest, done = record(argument(pairs, frame, 5), FOREST), 0
        while rows - done >= forest.least_lane_rows:
            count = min(block, rows - done)
            score_block(forest, x, done, count, width, pointer(scores, np.float64), scratch)
            done += count
        walk(forest, x, done, rows, width, scores, scratch)
        return 0

    return kernel
