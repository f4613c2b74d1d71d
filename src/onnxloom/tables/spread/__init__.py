"""Scoring on the workers of Dask and Spark."""
