"""From formulas to loop nests: fusing, choosing layouts and tiles, and writing the loops."""
