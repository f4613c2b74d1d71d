"""Symbolic sizes against plain integers, and the solver against trying every size."""

import copy
import itertools
import operator
import pickle
import random

import numpy as np
import pytest

from onnxloom import Dim, ShapeConstraint, ShapeError
from onnxloom.dims import (
    Solver,
    TooComplexError,
    bounds_of,
    broadcast,
    evaluate,
    exact_quotient,
    is_nonnegative,
    maximum,
    minimum,
    nonzero_or,
    parse_formula,
    substitute,
)
from onnxloom.dims.constraints import simplified

N, M, H = Dim("N"), Dim("M"), Dim("H")
PAIRS = [{"N": n, "M": m} for n, m in itertools.product((0, 1, 2, 3, 4, 7, 12), repeat=2)]


def plain_broadcast(a, b):
    if min(a, b) < 0 or (a != b and 1 not in (a, b)):
        raise ValueError
    return b if a == 1 else a


OPERATIONS = [
    *((op, op) for op in (operator.add, operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (minimum, min),
    (maximum, max),
    (nonzero_or, lambda a, b: a or b),
    (broadcast, plain_broadcast),
]


def random_formula(rng, depth):
    """A size, and the same computation on plain integers."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice(["N", "N", "M", "M", -3, -1, 0, 1, 2, 2, 3, 4, 6])
        return (Dim(leaf), operator.itemgetter(leaf)) if isinstance(leaf, str) else (leaf, lambda values: leaf)
    (a, plain_a), (b, plain_b) = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    symbolic, plain = rng.choice(OPERATIONS)
    try:
        return symbolic(a, b), lambda values: plain(plain_a(values), plain_b(values))
    except (ValueError, ArithmeticError):
        return a, plain_a


def check_formula(seed):
    rng = random.Random(seed)
    size, plain = random_formula(rng, 4)
    assert type(size) is int or size.symbols
    assert parse_formula(str(size)) == size, (seed, size)
    for values in rng.sample(PAIRS, 10):
        try:
            expected = plain(values)
        except (ValueError, ZeroDivisionError):
            continue
        assert evaluate(size, values) == expected, (seed, size, values)
        assert evaluate(substitute(size, {"N": M + values["N"] - values["M"]}), values) == expected, (seed, size)
        ranges = {name: (max(value - 1, 0), value + 2) for name, value in values.items()}
        assert evaluate(substitute(size, {}, ranges), values) == expected, (seed, size, values)
        for low, high in (bounds_of(size), bounds_of(size, ranges)):
            assert low <= expected <= high, (seed, size, values)
        assert expected >= 0 or not (is_nonnegative(size) or is_nonnegative(size, ranges)), (seed, size, values)


def test_the_algebra_agrees_with_plain_integers():
    for seed in range(700):
        check_formula(seed)


def check_system(seed):
    """Gives whether the system was refused."""
    rng, solver, solutions = random.Random(seed), Solver(["N", "M"]), PAIRS
    meanings = {
        "equal": operator.eq,
        "at_most": operator.le,
        "broadcast": lambda a, b: a == b or 1 in (a, b),
        "divisible": lambda a, b: a % b == 0,
    }

    def satisfied(kind, a, b, values):
        try:
            return meanings[kind](a(values), b(values))
        except (ValueError, ZeroDivisionError):
            return False

    for kind in rng.choices(list(meanings), k=3):
        (a, plain_a), (b, plain_b) = random_formula(rng, 2), random_formula(rng, 1)
        solutions = [values for values in solutions if satisfied(kind, plain_a, plain_b, values)]
        try:
            solver.add(simplified(ShapeConstraint(kind, (a, b))))
        except ShapeError:
            assert not solutions, seed
            return True
    for values, name in itertools.product(solutions, "NM"):
        assert evaluate(solver.simplify(Dim(name)), values) == values[name], seed
        assert solver.allowed(name) is None or values[name] in solver.allowed(name), seed
    return False


def test_the_solver_never_loses_a_solution():
    assert 50 < sum(map(check_system, range(300))) < 280


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (2 * N + 1, "2*N + 1"),
        (N * 4, "4*N"),
        (N + M, "M + N"),
        (3 - N, "3 - N"),
        (N * N * M, "M*N**2"),
        ((H - 1) // 2 + 1, "(H + 1)//2"),
        (((H + 1) // 2 + 1) // 2, "(H + 3)//4"),
        (2 * (H // 2), "2*(H//2)"),
        ((N + 7) % 4, "(N + 3)%4"),
        (maximum(maximum(N - 1, 0) - 1, 0), "max(N - 2, 0)"),
        (broadcast(N, broadcast(M, N)), "broadcast(M, N)"),
        (Dim("batch size"), "batch size"),
        (Dim("batch size") + 1, "'batch size' + 1"),
    ],
)
def test_formulas_read_well(size, text):
    assert str(size) == text


def test_equal_sizes_compare_equal_and_known_ones_are_ints():
    assert len({(N + 1) * (M + 1), 1 + M + N + M * N}) == 1
    assert (4 * N + 2) // 2 == 2 * N + 1 and N * M * 12 // (4 * M) == 3 * N
    assert minimum(N, N + 1) == maximum(N, N // 2) == broadcast(N, 1) == N
    assert broadcast(N, M) not in (N, M)
    known = [N - N, N * 0, (2 * N + 1) % 2, minimum(N, 0), broadcast(N, 5), (N + np.int64(3)) - N]
    assert known == [0, 0, 1, 0, 5, 3] and {type(size) for size in known} == {int}


def test_exact_quotient():
    assert exact_quotient(N * N - M * M, N + M) == N - M
    assert exact_quotient(6 * N + 3, 3) == 2 * N + 1
    assert exact_quotient(6 * N + 1, 3) is exact_quotient(N, M) is exact_quotient(N, 0) is None


def test_a_dim_is_immutable_and_survives_copying():
    size = maximum((H + 1) // 2, N)
    assert size.symbols == {"H", "N"}
    for twin in (pickle.loads(pickle.dumps(size)), copy.deepcopy(size)):
        assert twin == size and evaluate(twin, {"H": 7, "N": 1}) == 4
    with pytest.raises(AttributeError):
        size.terms = ()
    with pytest.raises(TypeError):
        size + 0.5


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("floor(H/2 - 1/2) + 1", (H + 1) // 2),
        ("ceiling(H/4)", (H + 3) // 4),
        ("Max(1, N)*Mod(M, 2)", maximum(N, 1) * (M % 2)),
        ("((H - 1)//2) + 1", (H + 1) // 2),
        ("__import__('os').getpid()", None),
        ("N/2", None),
        ("N//0", None),
        ("9**9**9**9", None),
        ("(" * 240 + "N" + ")" * 240, None),
        ("batch size", None),
    ],
)
def test_formulas_are_parsed_and_never_run(text, size):
    assert parse_formula(text) == size


def test_a_formula_cannot_grow_without_end():
    with pytest.raises(TooComplexError):
        np.prod([Dim(f"s{index}") + 1 for index in range(40)])
