"""Columns to feeds: which column goes to which input, and how its cells are cast."""
