"""Native code: the only user of Numba and llvmlite."""
