"""Forests whose answer only rises, or only falls, with a column: keeping them so, and noticing when a fit does not."""
