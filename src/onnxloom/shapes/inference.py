"""Inference for one node or a whole graph: the passes over it, and the solving of what they require."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnxloom.dims import Dim, ShapeConstraint, Size, Solver, symbol, symbols_of
from onnxloom.errors import ShapeError, printable, quoted
from onnxloom.graph.model import Graph, Node
from onnxloom.shapes.registry import Rules
from onnxloom.shapes.result import UNKNOWN, OnnxKind, ShapeResult
from onnxloom.shapes.scope import Scope, ShapeNote, Walk
from onnxloom.values import TensorType

_MOST_PASSES = 4


def infer_node(
    node: Node, inputs: Sequence[ShapeResult | None], rules: Rules | None = None
) -> tuple[list[ShapeResult], list[ShapeConstraint]]:
    """A result for each output of `node`, and the constraints that it imposes. Raises ShapeError if it cannot run.

    `inputs` may go on with the values that the node's subgraphs capture. A size that is not a formula of the inputs'
    gets a new symbol, named after the node's first output: "y#0".
    """
    scope = Scope(Walk(rules or {}, for_compiler=True))
    captured = zip(node.captured, inputs[len(node.inputs) :], strict=False)
    scope.results = {name: result for name, result in captured if result}
    return scope.infer(node, inputs[: len(node.inputs)]), list(scope.constraints)


def infer_graph(
    graph: Graph,
    known: Mapping[str, ShapeResult] | None = None,
    lenient: bool = False,
    *,
    rules: Rules | None = None,
) -> GraphShapes:
    """The results of a graph whose local functions are inlined. Raises ShapeError if it can run at no size.

    `known` describes inputs, in place of their declared types, and outer names. An input with a default is not taken
    for a constant. If `lenient`, nothing is raised: failures become notes, and leave the node's outputs unknown.
    A rule in `rules` that returns None makes its operator opaque.
    """
    return GraphShapes(graph, dict(known or {}), lenient, rules or {})


class GraphShapes(Mapping[str, ShapeResult]):
    """A result for each value of a graph, simplified by all that its constraints imply.

    `inputs` and `unsolved` hold results as they were before that, with every symbol still in place.
    """

    def __init__(
        self,
        graph: Graph,
        known: Mapping[str, ShapeResult],
        lenient: bool,
        rules: Rules,
    ) -> None:
        self.graph, self.rules, self._lenient = graph, rules, lenient
        self.inputs = _input_results(graph, known)
        sizes = (size for result in self.inputs.values() for size in (*(result.shape or ()), result.length or 0))
        named = (name for size in sizes for name in sorted(symbols_of(size)))
        self.input_symbols = tuple(dict.fromkeys((*named, *(n for r in self.inputs.values() for n in r.symbols))))
        self.solver = Solver(self.input_symbols)
        self._walk = Walk(rules, set(self.input_symbols))
        self.failures: list[ShapeError] = []
        self.unsolved = self._pass(self.inputs)
        self._inputs_of_last_pass = self.inputs
        self._assumed: dict[str, Size] = {}
        self._refine()
        self._results = self._final(self.unsolved)

    def __getitem__(self, name: str) -> ShapeResult:
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def of(self, subgraph: Graph) -> Mapping[str, ShapeResult]:
        """The results inside a subgraph at any depth, which hold on every iteration. Empty if it is never reached."""
        scope = self._walk.bodies.get(subgraph)
        return self._final(scope.results) if scope else {}

    def assuming(self, given: Sequence[ShapeConstraint]) -> GraphShapes:
        """The results when the symbols also meet `given`. Raises ShapeError if they cannot."""
        twin = copy.copy(self)
        twin.solver, twin._walk = self.solver.copy(), self._walk.copy()
        twin.unsolved, twin.failures, own = dict(self.unsolved), list(self.failures), Solver()
        for constraint in given:
            twin.solver.add(constraint)
            own.add(constraint)
        twin._assumed = self._assumed | own.bindings
        twin._refine()
        twin._results = twin._final(twin.unsolved)
        return twin

    @property
    def constraints(self) -> tuple[ShapeConstraint, ...]:
        """What the nodes require, less what the assumed sizes meet, and what concerns symbols that no result shows."""
        shown = set(self.input_symbols).union(*(result.symbols for result in self.unsolved.values()))
        imposed = (c for c in self.solver.constraints if c.origin and c.symbols <= shown)
        return tuple(c for c in imposed if not (self._assumed and c.holds(self._assumed)))

    @property
    def notes(self) -> tuple[ShapeNote, ...]:
        return (*self._walk.notes, *dict.fromkeys(ShapeNote("failure", str(error)) for error in self.failures))

    def violation(self, shapes_by_input: Mapping[str, Sequence[int]]) -> str | None:
        """A sentence on the constraint that feeds of these shapes break, or None if none is known to be broken."""
        shapes = {
            name: tuple(shape)
            for name, shape in shapes_by_input.items()
            if name in self.inputs and self.inputs[name].kind is OnnxKind.TENSOR
        }
        sizes: dict[str, int] = {}
        places: dict[str, str] = {}
        plain = True
        for name, shape in shapes.items():
            declared = self.inputs[name].shape
            plain = plain and declared is not None and len(declared) == len(shape)
            for axis, (dim, size) in enumerate(zip(declared or (), shape, strict=False)):
                if isinstance(dim, Dim):
                    plain = plain and dim.name is not None and sizes.setdefault(dim.name, size) == size
                    places.setdefault(str(dim), f"axis {axis} of {quoted(name)}")
        if not plain:
            # Nothing holds feeds to the names in a model, so the formulas may not apply to these.
            known = self.inputs | {name: self.inputs[name].like(shape) for name, shape in shapes.items()}
            return next(map(str, infer_graph(self.graph, known, lenient=True, rules=self.rules).failures), None)
        for constraint in self.solver.constraints:
            if constraint.origin and constraint.holds(sizes) is False:
                names = sorted(constraint.symbols & sizes.keys())
                facts = " and ".join(f"{printable(name)} = {sizes[name]} ({places[name]})" for name in names)
                return f"The {constraint.origin} needs {constraint.condition}, but the feeds have {facts}."
        return None

    def _pass(self, inputs: Mapping[str, ShapeResult]) -> dict[str, ShapeResult]:
        self._walk.undecided = False
        scope = Scope(self._walk).run(self.graph, inputs)
        for error in scope.failures:
            self._fail(error)
        self._solve(scope.constraints)
        return scope.results

    def _solve(self, constraints: Iterable[ShapeConstraint]) -> None:
        for constraint in constraints:
            try:
                self.solver.add(constraint)
            except ShapeError as error:
                self._fail(error)

    def _fail(self, error: ShapeError) -> None:
        if not self._lenient:
            raise error
        self.failures.append(error)

    def _refine(self) -> None:
        """Goes over the graph again while that can settle what a rule left unknown, such as the rank of a Squeeze."""
        for _ in range(_MOST_PASSES):
            inputs = self._final(self.inputs)
            if inputs == self._inputs_of_last_pass or not self._walk.undecided or self.failures:
                return
            self._inputs_of_last_pass = inputs
            for name, result in self._pass(inputs).items():
                self.unsolved[name] = self._refined(self.unsolved[name], result)

    def _refined(self, old: ShapeResult, new: ShapeResult) -> ShapeResult:
        """Symbols keep their names from pass to pass, so the new pass only adds what it has settled."""
        if old.shape is None or new.shape is None or len(old.shape) != len(new.shape):
            return new if old.shape is None else old
        made = self._walk.made.keys()
        for before, after in zip(old.shape, new.shape, strict=True):
            if not made.isdisjoint(symbols_of(before)) and made.isdisjoint(symbols_of(after)):
                self._solve([ShapeConstraint("equal", (before, after))])
        shape = tuple(b if made.isdisjoint(symbols_of(b)) else a for a, b in zip(old.shape, new.shape, strict=True))
        return new if shape == new.shape else replace(old, shape=shape)

    def _final(self, results: Mapping[str, ShapeResult]) -> dict[str, ShapeResult]:
        if not (self.solver.bindings or self.solver.ranges):
            return dict(results)
        simplified: dict[Dim, Size] = {}

        def simplify(size: Dim) -> Size:
            if size not in simplified:
                try:
                    simplified[size] = self.solver.simplify(size)
                except (ValueError, ArithmeticError):  # In a branch that these sizes cannot take.
                    simplified[size] = size
            return simplified[size]

        return {name: result.map_sizes(simplify) for name, result in results.items()}


def _input_results(graph: Graph, known: Mapping[str, ShapeResult]) -> dict[str, ShapeResult]:
    """The graph's inputs and outer names, with a symbol such as `X_0` for each size that has no name."""
    results = {info.name: ShapeResult.from_type(info.type) for info in graph.inputs}
    declared = {size for info in graph.inputs if isinstance(info.type, TensorType) for size in info.type.shape or ()}
    for info in graph.inputs:
        if isinstance(info.type, TensorType) and any(_is_hyphenated(size, declared) for size in info.type.shape or ()):
            pairs = zip(info.type.shape or (), results[info.name].dims, strict=True)
            results[info.name] = results[info.name].like(
                symbol(str(t)) if _is_hyphenated(t, declared) else s for t, s in pairs
            )
    results |= dict.fromkeys(graph.outer_names, ShapeResult()) | dict(known)
    taken = set[str]().union(*(result.symbols for result in results.values()))

    def named(name: str, result: ShapeResult) -> ShapeResult:
        if result.kind is OnnxKind.OPTIONAL and result.element:
            return ShapeResult.optional(named(name, result.element), result.present)
        if result.shape is None or UNKNOWN not in result.shape:
            return result
        shape, stem = list(result.shape), re.sub(r"\W|^(?=\d)", "_", name[:60], flags=re.ASCII)
        for axis in (axis for axis, size in enumerate(result.shape) if size == UNKNOWN):
            own = f"{stem}_{axis}"
            while own in taken:
                own = f"{own}_{len(taken)}"
            taken.add(own)
            shape[axis] = symbol(own)
        return replace(result, shape=tuple(shape))

    return {name: named(name, result) for name, result in results.items()}


def _is_hyphenated(size: int | str | None, declared: set[int | str | None]) -> bool:
    """A name such as "batch-size" is no difference of two sizes."""
    words = isinstance(size, str) and re.fullmatch(r"[A-Za-z_]+(-[A-Za-z_]+)+", size)
    return bool(words and not declared.issuperset(words[0].split("-")))
