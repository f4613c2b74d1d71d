"""Kernels that serve every model, written for Numba. Nothing else imports it, and only to fill the cache."""
