"""Columns to feeds and results to columns, for data frames, files and clusters."""
