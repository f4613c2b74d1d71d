"""Outputs as columns, and the files that they go to."""
