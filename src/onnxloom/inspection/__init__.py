"""Reports on a model and its runs, and the public editing functions."""
