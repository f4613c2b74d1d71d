"""Rewrites the parts of an export that differ from their estimator."""
