"""Samples: rows and targets, checked, and a model run over them."""
