"""Einsum, as sums of products of two operands at a time."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple, TypeAlias

from onnxloom.compiler.formulas import Expr, Position, product, reduced, typical
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, expect_kind, lowering
from onnxloom.dims import Size

# A letter, or the place of an axis in an ellipsis, counted from its end.
Label: TypeAlias = str | int
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Factor(NamedTuple):
    labels: Sequence[Label]
    operand: Operand


@lowering("Einsum")
def einsum(*inputs: Operand, equation: str, builder: Builder) -> Operand:
    expect_kind(inputs[0], "fiu")
    factors, output = _parsed(equation, inputs)
    sizes: dict[Label, Size] = {}
    for labels, x in factors:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = builder.broadcast([sizes.get(label, 1)], [size])
    expect(len(set(output) & sizes.keys()) == len(output), "its output repeats a letter, or has one that no input has")

    def needed(chosen: Sequence[int]) -> list[Label]:
        """The labels of these factors that the output or another factor has too."""
        later = {*output, *(label for n, factor in enumerate(factors) if n not in chosen for label in factor.labels)}
        return [label for label in _labels_of([factors[n] for n in chosen]) if label in later]

    def elements(chosen: Sequence[int]) -> int:
        return typical(product(sizes[label] for label in needed(chosen)))

    if len(factors) > 1:
        for number, factor in enumerate(factors):
            kept = needed([number])
            if set(kept) != set(factor.labels):
                factors[number] = _contracted([factor], kept, sizes)
    while len(factors) > 2:
        pair = min(combinations(range(len(factors)), 2), key=elements)
        joined = _contracted([factors[number] for number in pair], needed(pair), sizes)
        factors = [joined, *(factor for number, factor in enumerate(factors) if number not in pair)]
    return _contracted(factors, output, sizes).operand


def _parsed(equation: str, inputs: Sequence[Operand]) -> tuple[list[_Factor], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    expect(all(map(_TERM.fullmatch, (*terms, right))) and len(terms) == len(inputs), "its equation is malformed")
    hidden = [x.rank - len(term.replace(".", "")) for term, x in zip(terms, inputs, strict=True)]
    factors = [_Factor(_spelled(term, count), x) for term, count, x in zip(terms, hidden, inputs, strict=True)]
    expect(all(len(labels) == x.rank for labels, x in factors), "its equation does not fit its inputs")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter, n in Counter(left).items() if n == 1 and letter.isalpha()))
    return factors, _spelled(right, max(hidden))


def _spelled(term: str, hidden: int) -> list[Label]:
    before, ellipsis, after = term.partition("...")
    return [*before, *(range(-hidden, 0) if ellipsis else ()), *after]


def _labels_of(factors: Sequence[_Factor]) -> list[Label]:
    return list(dict.fromkeys(label for factor in factors for label in factor.labels))


def _contracted(factors: Sequence[_Factor], kept: Sequence[Label], sizes: dict[Label, Size]) -> _Factor:
    summed = [label for label in _labels_of(factors) if label not in kept]

    def term(position: Position) -> Expr:
        index = dict(zip((*kept, *summed), position, strict=True))
        return reduce(Expr.__mul__, (x.at([index[label] for label in labels]) for labels, x in factors))

    def element(at: Position) -> Expr:
        return reduced("add", [sizes[label] for label in summed], lambda inner: term([*at, *inner]))

    return _Factor(kept, factors[0].operand.builder.compute([sizes[label] for label in kept], element))
