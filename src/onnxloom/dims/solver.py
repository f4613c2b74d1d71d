"""Merges constraints and propagates them to a fixed point."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from math import inf

from onnxloom.dims.algebra import substitute
from onnxloom.dims.bounds import ANY_SIZE, Interval, is_nonnegative
from onnxloom.dims.constraints import ShapeConstraint
from onnxloom.dims.dim import Dim, Size, TooComplexError, symbol, symbols_of, terms_of
from onnxloom.errors import ShapeError

MOST_LISTED_VALUES = 1024
_LARGEST_SIZE = 1 << 48
_MOST_REASONS = 6
_MOST_VISITS = 32


class Solver:
    """What a set of constraints implies. Everything that it concludes follows from them; it may miss something.

    `inputs` are the symbols that a user chooses. Others are expressed by them, and never the other way round.
    """

    def __init__(self, inputs: Iterable[str] = ()) -> None:
        # Those added, less any that the earlier ones imply.
        self.constraints: list[ShapeConstraint] = []
        self._seen: set[ShapeConstraint] = set()
        self.bindings: dict[str, Size] = {}
        self.ranges: dict[str, Interval] = {}
        self._inputs = {name: index for index, name in enumerate(inputs)}
        self._sets: dict[str, frozenset[int]] = {}
        self._reasons: dict[str, dict[ShapeConstraint, None]] = defaultdict(dict)
        self._watchers: dict[str, dict[ShapeConstraint, None]] = defaultdict(dict)
        self._bound_to: dict[str, set[str]] = defaultdict(set)

    def add(self, constraint: ShapeConstraint) -> None:
        """Raises ShapeError, which names the nodes on both sides, if `constraint` contradicts the others."""
        if constraint in self._seen:
            return
        implied = constraint.holds(self.bindings, self.ranges)
        pending, visits = deque([constraint]), dict[ShapeConstraint, int]()
        while pending:
            current = pending.popleft()
            # Bounds can chase one another for ever, as those of N < M and M < N do.
            visits[current] = visits.get(current, 0) + 1
            if visits[current] <= _MOST_VISITS:
                for name in self._learn(current):
                    pending.extend(self._watchers.pop(name, ()))
        self._seen.add(constraint)
        if not implied:
            self.constraints.append(constraint)

    def copy(self) -> "Solver":
        twin = Solver(self._inputs)
        twin.constraints, twin._seen, twin.bindings = list(self.constraints), set(self._seen), dict(self.bindings)
        twin.ranges, twin._sets = dict(self.ranges), dict(self._sets)
        twin._reasons.update((name, dict(found)) for name, found in self._reasons.items())
        twin._watchers.update((name, dict(found)) for name, found in self._watchers.items())
        twin._bound_to.update((name, set(found)) for name, found in self._bound_to.items())
        return twin

    def simplify(self, size: Size) -> Size:
        """Raises as `substitute` does."""
        return substitute(size, self.bindings, self.ranges)

    def allowed(self, name: str) -> frozenset[int] | None:
        """The values that the symbol may still take, if they are few."""
        size = self.bindings.get(name, symbol(name))
        if isinstance(size, int):
            return frozenset([size])
        values = self._candidates(other := min(size.symbols)) if len(size.symbols) == 1 else None
        try:
            sizes = (substitute(size, {other: value}) for value in values or ())
            return frozenset(size for size in sizes if isinstance(size, int)) or None
        except (ValueError, ArithmeticError):
            return None

    def summary(self, name: str) -> str:
        """The symbol with all that is known of it alone, such as "1 <= S <= 512"."""
        (low, high), values = self.ranges.get(name, ANY_SIZE), sorted(self._sets.get(name, ()))
        if name in self.bindings:
            return f"{name} = {self.bindings[name]}"
        if values and len(values) <= high - low:
            shown = [*map(str, values)] if len(values) <= 8 else [*map(str, values[:3]), "...", str(values[-1])]
            return f"{name} in {{{', '.join(shown)}}}"
        if high < inf:
            return f"{low} <= {name} <= {high}" if low else f"{name} <= {high}"
        return f"{name} >= {low}" if low else name

    def _candidates(self, name: str) -> frozenset[int] | None:
        low, high = self.ranges.get(name, ANY_SIZE)
        if name in self._sets or high - low >= MOST_LISTED_VALUES:
            return self._sets.get(name)
        return frozenset(range(int(low), int(high) + 1))

    def _learn(self, source: ShapeConstraint) -> list[str]:
        """Applies one constraint, and gives the symbols of which more is now known."""
        try:
            current = replace(source, sizes=tuple(map(self.simplify, source.sizes)))
            verdict = current.holds(ranges=self.ranges)
            if verdict is False:
                raise self._contradiction(source)
            changed = [] if verdict else self._narrow(current, source)
        except TooComplexError:
            return []
        except (ValueError, ZeroDivisionError):
            raise self._contradiction(source) from None
        for name in () if verdict else current.symbols:
            self._watchers[name][source] = None
        return changed

    def _narrow(self, current: ShapeConstraint, source: ShapeConstraint) -> list[str]:
        if len(current.symbols) > 1 and current.kind == "equal" and (found := self._isolated(current)):
            return self._bind(*found, source)
        if len(current.symbols) == 1:
            return self._restrict(min(current.symbols), current, source)
        bounded = [name for name in sorted(current.symbols) if name in self._inputs and current.kind != "broadcast"]
        return [changed for name in bounded for changed in self._restrict(name, current, source)]

    def _isolated(self, equality: ShapeConstraint) -> tuple[str, Size] | None:
        """A symbol that the equality defines, and its formula. Later symbols give way to earlier ones."""
        difference = equality.sizes[0] - equality.sizes[1]
        found = []
        for monomial, coefficient in terms_of(difference):
            if len(monomial) == abs(coefficient) == 1 and (name := monomial[0].name):
                value = symbol(name) - coefficient * difference
                others = symbols_of(value)
                readable = name not in self._inputs or (others <= self._inputs.keys() and is_nonnegative(value))
                if readable and name not in others:
                    found.append((name, value))
        return max(found, key=lambda pair: (self._inputs.get(pair[0], inf), len(pair[0]), pair[0]), default=None)

    def _restrict(self, name: str, current: ShapeConstraint, source: ShapeConstraint) -> list[str]:
        if name in self.bindings:
            return []
        before = self.ranges.get(name, ANY_SIZE), self._sets.get(name)
        low, high = self._possible_range(name, current, before[0])
        values = None if before[1] is None else frozenset(value for value in before[1] if low <= value <= high)
        if len(current.symbols) == 1 and current.holds(ranges={name: (low, high)}) is None:
            if values is None and high - low < MOST_LISTED_VALUES:
                values = frozenset(range(int(low), int(high) + 1))
            elif values is None and current.kind == "one_of" and current.sizes[0] == symbol(name):
                values = frozenset(v for v in current.sizes[1:] if isinstance(v, int) and low <= v <= high)
            if values is not None:
                values = frozenset(value for value in values if current.holds({name: value}) is not False)
        if values is not None:
            low, high = min(values, default=1), max(values, default=0)
        if low > high:
            raise self._contradiction(source)
        if low == high:
            return self._bind(name, int(low), source)
        if ((low, high), values) == before:
            return []
        self.ranges[name] = low, high
        if values is not None:
            self._sets[name] = values
        self._reasons[name][source] = None
        return [name]

    def _possible_range(self, name: str, constraint: ShapeConstraint, known: Interval) -> Interval:
        """Cuts from each end of the known range what interval arithmetic shows to break the constraint."""
        others = {other: self.ranges[other] for other in constraint.symbols if other in self.ranges}

        def impossible(low: float, high: float) -> bool:
            return constraint.holds(ranges=others | {name: (low, high)}) is False

        low, high = known
        top = int(min(high, _LARGEST_SIZE))
        if low <= top and impossible(low, low):
            reach = next((step for step in (2, 16, 4096) if not impossible(low, low + step)), top - int(low))
            ends = range(int(low), min(int(low) + reach, top) + 1)
            # Bisection stops beside a point that it has tested, so the cut is sound for any test.
            low = ends[0] + bisect_left(ends, True, key=lambda end: not impossible(known[0], end))
        if low <= top and impossible(top, high):
            starts = range(int(low), top)
            high = low + bisect_left(starts, True, key=lambda start: impossible(start, known[1])) - 1
        return low, high

    def _bind(self, name: str, value: Size, source: ShapeConstraint) -> list[str]:
        users = self._bound_to.get(name, set())
        updated = {user: substitute(self.bindings[user], {name: value}) for user in users} | {name: value}
        self._reasons[name][source] = None
        # What bounded the symbol now bounds its formula.
        self._watchers[name].update(self._reasons[name] if isinstance(value, Dim) else {})
        self.bindings |= updated
        self.ranges.pop(name, None)
        self._sets.pop(name, None)
        for other in symbols_of(value):
            self._bound_to[other].update(updated)
        return [name]

    def _contradiction(self, source: ShapeConstraint) -> ShapeError:
        """Follows the symbols of `source` to the constraints that narrowed them, and theirs in turn."""
        found, names = {source: None}, deque(sorted(source.symbols))
        seen = set(names)
        while names and len(found) <= _MOST_REASONS:
            for reason in reversed(self._reasons.get(names.popleft(), {})):
                found[reason] = None
                names.extend(sorted(reason.symbols - seen))
                seen |= reason.symbols
        first, *others = sorted(list(found)[: _MOST_REASONS + 1], key=lambda constraint: not constraint.origin)
        causes = " and ".join(f"the {c.origin} needs {c.condition}" if c.origin else c.condition for c in others)
        subject = f"The {first.origin} needs {first.condition}" if first.origin else f"It is given that {first}"
        message = f"{subject}, but {causes}." if causes else f"{subject}, which no size satisfies."
        return ShapeError(message, node=first.node or None, operator=first.operator or None)
