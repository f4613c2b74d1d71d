"""Symbolic sizes and constraints. Knows nothing of ONNX."""

from onnxloom.dims.algebra import broadcast, evaluate, exact_quotient, maximum, minimum, nonzero_or, substitute
from onnxloom.dims.bounds import bounds_of, is_nonnegative
from onnxloom.dims.constraints import ShapeConstraint
from onnxloom.dims.dim import Dim, Size, TooComplexError, abbreviating, let, symbol, symbols_of
from onnxloom.dims.parse import parse_formula
from onnxloom.dims.solver import Solver

__all__ = [
    "Dim",
    "ShapeConstraint",
    "Size",
    "Solver",
    "TooComplexError",
    "abbreviating",
    "bounds_of",
    "broadcast",
    "evaluate",
    "exact_quotient",
    "is_nonnegative",
    "let",
    "maximum",
    "minimum",
    "nonzero_or",
    "parse_formula",
    "substitute",
    "symbol",
    "symbols_of",
]
