"""Operators written once in terms of simpler ones, which gives them their answer, shape, native code and gradient."""
