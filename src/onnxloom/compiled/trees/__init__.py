"""Tree ensembles: the model stays data, and the kernels are fixed."""
