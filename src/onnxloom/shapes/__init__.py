"""Shape rules, a file per family, and their propagation."""
