"""What the compiler makes, and all that is needed to run it: NumPy and the standard library."""
