"""Reads the formulas that exporters write for sizes. The text is parsed, never run."""

import ast
import operator
import warnings
from collections.abc import Callable
from functools import lru_cache, reduce

from onnxloom.dims.algebra import broadcast, maximum, minimum, nonzero_or, power
from onnxloom.dims.dim import Size, symbol

_LONGEST_FORMULA = 500
_OPERATORS: dict[type[ast.operator], Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: power,
}
# By lower-case name, which covers SymPy's and PyTorch's spellings.
_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "mod": operator.mod,
    "pythonmod": operator.mod,
    "floordiv": operator.floordiv,
}


@lru_cache(maxsize=1 << 12)
def parse_formula(text: str) -> Size | None:
    """The size that `text` spells, such as "2*N + 1" or "floor(H/2)", or None if it is no formula."""
    if len(text) > _LONGEST_FORMULA:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _size(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None


def _size(tree: ast.expr) -> Size:
    match tree:
        case ast.Name(id=name) | ast.Constant(value=str(name)):
            return symbol(name)
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_size(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_size(left), _size(right))
        case ast.BoolOp(op=ast.Or(), values=values):
            return reduce(nonzero_or, map(_size, values))
        case ast.Call(func=ast.Name(id="floor" | "ceil" | "ceiling" as rounding), args=[inner], keywords=[]):
            top, bottom = _fraction(inner)
            return top // bottom if rounding == "floor" else (top + bottom - 1) // bottom
        case ast.Call(func=ast.Name(id=name), args=[_, *_] as args, keywords=[]) if name.lower() in _FUNCTIONS:
            return _FUNCTIONS[name.lower()](*map(_size, args))
    raise ValueError("not a formula")


def _fraction(tree: ast.expr) -> tuple[Size, Size]:
    """Inside floor and ceiling, SymPy divides exactly: `floor(H/2 - 1/2)`."""
    if not (isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Add | ast.Sub | ast.Mult | ast.Div)):
        return _size(tree), 1
    (a, b), (c, d) = _fraction(tree.left), _fraction(tree.right)
    if isinstance(tree.op, ast.Div):
        return a * d, b * c
    return (a * c if isinstance(tree.op, ast.Mult) else _OPERATORS[type(tree.op)](a * d, c * b)), b * d
