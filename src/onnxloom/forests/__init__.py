"""Tree ensembles: decoding them, and the tables that kernels read."""
