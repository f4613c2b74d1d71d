"""Kernels written by hand, for work that is no formula of a position."""
