"""From a loop nest to a kernel: vectorizing, register tiling, cache blocking, packing, and writing the loops."""
