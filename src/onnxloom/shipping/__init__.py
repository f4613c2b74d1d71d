"""Writes an executable as a wheel or a C library, which need no onnxloom."""
