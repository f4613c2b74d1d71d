"""Matrix products, Einsum and determinants."""

import string
from collections import Counter

from onnxloom.composites.values import Var, identity_matrix, where
from onnxloom.gradients.broadcasting import unbroadcast
from onnxloom.gradients.registry import Gradients, rule

_REST = "."  # An ellipsis as one character.


@rule("MatMul")
def matmul(g: Var, y: Var, a: Var, b: Var) -> Gradients:
    if b.rank == 1:
        column = g.unsqueeze(-1)
        return column * b, unbroadcast(column * a, b)
    if b.rank == 2:
        # One product over all the rows, however they are batched.
        return g @ b.swap(), _rows(a).transpose(1, 0) @ _rows(g)
    if a.rank == 1:
        row = g.unsqueeze(-2)
        return unbroadcast((row * b).sum([-1]), a), a.unsqueeze(-1) * row
    return unbroadcast(g @ b.swap(), a), unbroadcast(a.swap() @ g, b)


def _rows(x: Var) -> Var:
    return x if len(x.known_shape or ()) == 2 else x.op("Flatten", axis=-1)


@rule("Gemm")
def gemm(
    g: Var, y: Var, a: Var, b: Var, c: Var | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Gradients:
    flip = transA and a.rank > 1
    scaled, rows = g * alpha, _rows(a.swap() if flip else a)
    by_a = scaled @ (b if transB else b.transpose(1, 0))
    by_b = _rows(scaled).transpose(1, 0) @ rows if transB else rows.transpose(1, 0) @ _rows(scaled)
    return by_a.swap() if flip else by_a, by_b, c and unbroadcast(g, c) * beta


@rule("Einsum")
def einsum(g: Var, y: Var, *operands: Var, equation: str) -> Gradients:
    left, arrow, result = equation.replace(" ", "").replace("...", _REST).partition("->")
    if not arrow:
        once = sorted(label for label, count in Counter(left).items() if count == 1 and label.isalpha())
        result = _REST * (_REST in left) + "".join(once)
    terms = list(zip(left.split(","), operands, strict=True))
    spare = [letter for letter in string.ascii_letters if letter not in left]
    return [_einsum_operand(*term, [(result, g), *terms[:i], *terms[i + 1 :]], spare) for i, term in enumerate(terms)]


def _einsum_operand(labels: str, x: Var, others: list[tuple[str, Var]], spare: list[str]) -> Var:
    def axis_of(position: int) -> int:
        return position - len(labels) if _REST in labels[:position] else position

    # A repeated label reads a diagonal, so its gradient is spread on one.
    for position, label in enumerate(labels):
        if label in labels[:position]:
            fresh, *spare = spare
            others = [*others, (label + fresh, identity_matrix(x.size(axis_of(position)), x))]
            labels = labels[:position] + fresh + labels[position + 1 :]
    available = ",".join(term for term, _ in others)
    target = _REST * (_REST in available and _REST not in labels) + "".join(c for c in labels if c in available)
    first, *rest = (value for _, value in others)
    g = first.op("Einsum", *rest, equation=f"{available}->{target}".replace(_REST, "..."))
    if _REST in available:
        start, own = target.index(_REST), x.rank - len(labels) + 1 if _REST in labels else 0
        g = g.sum(range(start, start + g.rank - (len(target) - 1) - own))
    # A label that only this operand has was summed over.
    missing = [axis for axis, label in enumerate(_spelled_out(labels, x.rank)) if label not in available]
    g = g.unsqueeze(*missing)
    return g if g.shape == x.shape else unbroadcast(g.op("Expand", x.sizes()), x)


def _spelled_out(labels: str, rank: int) -> str:
    return labels.replace(_REST, _REST * (rank - len(labels) + 1))


@rule("Det")
def det(g: Var, y: Var, x: Var) -> Var:
    """ONNX has no inverse. The cofactor (i, j) is the determinant with row i replaced by the unit vector j."""
    units = identity_matrix(x.size(-1), x)
    replaced = where(units.unsqueeze(1, 3) > 0, units.unsqueeze(1), x.unsqueeze(-4, -3))
    return g.unsqueeze(-2, -1) * replaced.op("Det")
