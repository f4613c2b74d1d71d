"""The steps that skl2onnx lacks or gets wrong, a file for each family. Importing the folder registers them."""

from onnxloom.converting.rules import (
    composition,
    curves,
    encoders,
    forests,
    functions,
    kernels,
    linear,
    neighbours,
    scalers,
    text,
    wrappers,
)

__all__ = [
    "composition",
    "curves",
    "encoders",
    "forests",
    "functions",
    "kernels",
    "linear",
    "neighbours",
    "scalers",
    "text",
    "wrappers",
]
