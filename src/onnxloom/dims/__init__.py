"""Symbolic sizes and constraints. Knows nothing of ONNX."""
