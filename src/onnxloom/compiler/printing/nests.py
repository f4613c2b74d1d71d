"""A loop nest as text."""

from collections import Counter

import numpy as np

from onnxloom.compiler.formulas import Axis, Expr, Index, Read, indices_of
from onnxloom.compiler.printing.names import ProgramNames
from onnxloom.compiler.statements import Write
from onnxloom.dims import Size
from onnxloom.values import dtype_name

# With how tightly each binds.
_INFIX = {
    **{"or": ("|", 1), "and": ("&", 2), "add": ("+", 4), "sub": ("-", 4), "mul": ("*", 5), "div": ("/", 5)},
    **{"eq": ("==", 3), "ne": ("!=", 3), "lt": ("<", 3), "le": ("<=", 3), "gt": (">", 3), "ge": (">=", 3)},
}
_REDUCTIONS = {"add": "sum", "mul": "product"}
_TIGHTEST = 6


def nest_lines(write: Write, names: ProgramNames) -> list[str]:
    names.begin_nest(write.axes, write.reduced_axes)
    printer = _ExpressionPrinter(write, names)
    value, target = printer.text(write.value), printer.element(Read(write.target, write.indices))
    lines, loops = [*printer.lines, f"{target} = {value}"], printer.loops(write.axes)
    return [f"for {loops}:", *indented(lines)] if loops else lines


def indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class _ExpressionPrinter:
    """A value that is used twice, and a reduction, get `lines` of their own."""

    def __init__(self, write: Write, names: ProgramNames) -> None:
        self._names = names
        terms = (term for part in write.parts for index in indices_of(part) for term in index.terms)
        self._uses = Counter([*(arg for part in write.parts for arg in part.args), *terms])
        self._named: dict[Expr, str] = {}
        self.lines: list[str] = []

    def loops(self, axes: tuple[Axis, ...]) -> str:
        return ", ".join(f"{self._names.axis(a)} < {self._names.size(a.size)}" for a in axes if a.size != 1)

    def element(self, place: Read) -> str:
        indices = ", ".join(map(self._index, place.indices))
        return f"{self._names.buffer(place.buffer)}{'.flat' if place.flat else ''}[{indices}]"

    def text(self, expr: Expr, binding: int = 0) -> str:
        """In brackets, if it binds less tightly than that."""
        if expr in self._named:
            return self._named[expr]
        if expr.op == "reduce":
            return self._reduction(expr)
        text, own = self._written_out(expr)
        if self._uses[expr] > 1 and expr.args:
            name = self._named[expr] = self._names.fresh("v")
            self.lines.append(f"{name} = {text}")
            return name
        return f"({text})" if own < binding else text

    def _reduction(self, expr: Expr) -> str:
        outer_lines, outer_named = self.lines, self._named
        self.lines, self._named = [], dict(outer_named)
        term = self.text(expr.args[0])
        inner, self.lines, self._named = [*self.lines, term], outer_lines, outer_named
        name, kind = self._names.fresh("v"), _REDUCTIONS.get(expr.detail.kind, expr.detail.kind)
        self._named[expr] = name
        self.lines += [f"{name} = {kind} over {self.loops(expr.detail.axes)}:", *indented(inner)]
        return name

    def _written_out(self, expr: Expr) -> tuple[str, int]:
        if expr.op == "literal":
            return str(np.frombuffer(expr.detail, expr.dtype)[0]), _TIGHTEST
        if expr.op == "read":
            return self.element(expr.detail), _TIGHTEST
        if expr.op == "index":
            text = self._index(expr.detail)
            return text, _TIGHTEST if text.isalnum() else 0
        if expr.op in _INFIX:
            sign, binding = _INFIX[expr.op]
            return f"{self.text(expr.args[0], binding)} {sign} {self.text(expr.args[1], binding + 1)}", binding
        args = [*map(self.text, expr.args), *([self._names.size(expr.detail)] if expr.op == "checked" else ())]
        return f"{dtype_name(expr.dtype) if expr.op == 'cast' else expr.op}({', '.join(args)})", _TIGHTEST

    def _index(self, index: Index) -> str:
        terms = [self._term(term, factor) for term, factor in index.terms.items()]
        if index.offset != 0 or not terms:
            terms.append(self._names.size(index.offset))
        return " + ".join(terms).replace("+ -", "- ")

    def _term(self, term: Axis | Expr, factor: Size) -> str:
        text = self._names.axis(term) if isinstance(term, Axis) else self.text(term, _TIGHTEST)
        if factor == 1:
            return text
        scale = self._names.size(factor)
        return f"({scale})*{text}" if " " in scale or "//" in scale or "%" in scale else f"{scale}*{text}"
