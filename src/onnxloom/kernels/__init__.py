"""NumPy operators, a file per family."""
