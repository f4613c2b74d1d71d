"""The stages between lowering and encoding. Each is a function from a Program to a Program."""
