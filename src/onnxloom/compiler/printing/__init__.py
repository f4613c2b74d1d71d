"""A program as text, after any stage. The wording is no promise."""
