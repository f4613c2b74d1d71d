"""Reverse-mode differentiation, from graph to graph: the sweep, and rules in a file per family."""
