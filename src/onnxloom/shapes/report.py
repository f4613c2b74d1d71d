"""`infer_shapes` and its report."""

from __future__ import annotations

import operator
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx

from onnxloom.dims import Dim, ShapeConstraint, Size, symbols_of
from onnxloom.errors import OnnxLoomError, ShapeError, listed, quoted
from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.mapped import Skimmed
from onnxloom.graph.model import Graph, Model
from onnxloom.graph.save import save_model, to_proto
from onnxloom.opset.prepare import LAST_IR_WITHOUT_DEFAULTS, prepare_model
from onnxloom.reports import Block, Report, Table, counted
from onnxloom.shapes.hints import annotated, conflicts
from onnxloom.shapes.inference import GraphShapes, infer_graph
from onnxloom.shapes.registry import Rules
from onnxloom.shapes.result import ShapeResult, read_size
from onnxloom.shapes.scope import ShapeNote
from onnxloom.values import TensorType, dtype_name

_JSON_FORMAT = 1
_LARGEST_SIZE = 2**63 - 1


def infer_shapes(model: ModelSource, rules: Rules | None = None, *, strict: bool = True) -> Shapes:
    """The kind, dtype and shape of every value as formulas of the input sizes, and the sizes that the model accepts.

    `rules` maps (domain, operator) to a function that takes a `ShapeResult` for each input, and attributes by
    keyword, and returns the outputs' results. A model that can run at no size raises ShapeError; with
    `strict=False` the cause becomes a note, and the rest is still inferred.
    """
    for key, function in (rules or {}).items():
        if not (isinstance(key, tuple) and len(key) == 2 and callable(function)):
            raise OnnxLoomError(f"rules maps (domain, operator) to a function; {quoted(key)} does not.")
    own = {("" if domain == "ai.onnx" else domain, name): rule for (domain, name), rule in (rules or {}).items()}
    loaded = load_model(model, mapper=Skimmed)
    graph = prepare_model(loaded, own).graph
    if loaded.ir_version <= LAST_IR_WITHOUT_DEFAULTS:
        graph = replace(graph, inputs=tuple(info for info in graph.inputs if info.name not in graph.initializers))
    return Shapes(loaded, infer_graph(graph, lenient=not strict, rules=own))


class Shapes(Report, Mapping[str, ShapeResult]):
    """The `ShapeResult` of each value of a model's main graph, by name."""

    def __init__(self, model: Model, inferred: GraphShapes) -> None:
        self._model, self._inferred = model, inferred

    def __getitem__(self, name: str) -> ShapeResult:
        return self._inferred[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._inferred)

    def __len__(self) -> int:
        return len(self._inferred)

    @property
    def constraints(self) -> tuple[ShapeConstraint, ...]:
        """What the sizes must satisfy, in the order of the nodes that impose it."""
        return self._inferred.constraints

    @cached_property
    def notes(self) -> tuple[ShapeNote, ...]:
        """Unknown operators, wrong declared types, and nodes that cannot run: each a `kind` and a `message`."""
        return (*self._inferred.notes, *conflicts(self._inferred))

    @cached_property
    def symbols(self) -> Mapping[str, str]:
        """Each symbol, with the first place where it stands."""
        places: dict[str, str] = {}
        for name, result in (*self._inferred.inputs.items(), *self._inferred.unsolved.items()):
            for axis, size in enumerate(result.shape or ()):
                for symbol in sorted(symbols_of(size)):
                    if symbol not in places:
                        places[symbol] = f"{'' if str(size) == symbol else 'in '}axis {axis} of {quoted(name)}"
            for symbol in sorted(result.symbols) if result.element else ():
                places.setdefault(symbol, f"in {quoted(name)}")
        return places

    @cached_property
    def subgraphs(self) -> Mapping[str, Mapping[str, ShapeResult]]:
        """The results inside each subgraph, by a path such as "loop/body". They hold on every iteration."""
        found: dict[str, Mapping[str, ShapeResult]] = {}

        def visit(graph: Graph, prefix: str) -> None:
            names = Counter(node.name for node in graph.nodes)
            for node in graph.nodes:
                label = node.name if node.name and names[node.name] == 1 else next(filter(None, node.outputs), "")
                for attribute, body in ((name, body) for name, a in node.attributes.items() for body in a.graphs):
                    results = self._inferred.of(body)
                    found[f"{prefix}{label}/{attribute}"] = {n: r for n, r in results.items() if n in body.local_names}
                    visit(body, f"{prefix}{label}/{attribute}/")

        visit(self._inferred.graph, "")
        return found

    def allowed(self, symbol: str | Dim) -> frozenset[int] | None:
        """The values that the constraints leave a symbol, or None if no finite set (of up to 1,024) is known."""
        if str(symbol) not in self.symbols:
            raise self._no_such(symbol)
        return self._inferred.solver.allowed(str(symbol))

    def resolve(self, sizes: Mapping[Any, int]) -> Shapes:
        """New shapes with these sizes put in for symbols. Raises ShapeError if they break a constraint."""
        given = [
            ShapeConstraint("equal", (size, _checked(key, n))) for key, n in sizes.items() for size in self._sizes(key)
        ]
        return Shapes(self._model, self._inferred.assuming(given))

    def _sizes(self, key: str | Dim) -> list[Size]:
        """What a key stands for: a symbol, a formula, or the input's axis that the file gives this text."""
        if str(key) in self.symbols:
            return [Dim(str(key))]
        axes = [
            size
            for info in self._inferred.graph.inputs
            if isinstance(info.type, TensorType)
            for text, size in zip(info.type.shape or (), self._inferred.inputs[info.name].shape or (), strict=True)
            if isinstance(key, str) and text == key
        ]
        if axes:
            # Several axes that are all called "?" have nothing to do with one another.
            return axes[:1] if len(set(axes)) == 1 else []
        formula = read_size(key) if isinstance(key, str | Dim) else None
        if not isinstance(formula, Dim) or not formula.symbols <= self.symbols.keys():
            raise self._no_such(key)
        return [formula]

    def _no_such(self, key: object) -> ShapeError:
        return ShapeError(f"The model has no size {quoted(key)}. Its symbols are {listed(self.symbols) or 'none'}.")

    def annotate(self) -> onnx.ModelProto:
        """A copy of the model that declares these shapes, with formulas as `dim_param`."""
        return to_proto(self._annotated())

    def save_annotated(self, path: str | os.PathLike[str]) -> None:
        """Writes `annotate()` to a file, at any size."""
        save_model(self._annotated(), path)

    def _annotated(self) -> Model:
        return replace(self._model, graph=annotated(self._model.graph, self._inferred))

    def to_dict(self) -> dict[str, Any]:
        solver = self._inferred.solver
        return {
            "format": _JSON_FORMAT,
            "values": _plain_results(self),
            "subgraphs": {path: _plain_results(results) for path, results in self.subgraphs.items()},
            "symbols": {
                name: {"place": place, "allowed": sorted(solver.allowed(name) or ()) or None}
                for name, place in self.symbols.items()
            },
            "constraints": [
                {"condition": c.condition, "kind": c.kind, "sizes": [*map(_plain_size, c.sizes)]}
                | {"node": c.node, "operator": c.operator}
                for c in self.constraints
            ],
            "notes": [note._asdict() for note in self.notes],
        }

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        stored = self._inferred.graph.initializers.keys() - self._inferred.inputs.keys()
        sections: dict[str, Sequence[tuple[str, str]]] = {
            "Values": [(name, str(result)) for name, result in self.items() if name not in stored],
            **{f"Inside {path}": [(n, str(r)) for n, r in inner.items()] for path, inner in self.subgraphs.items()},
            "Symbols": [(self._inferred.solver.summary(name), place) for name, place in self.symbols.items()],
            "Constraints": [(constraint.condition, constraint.origin) for constraint in self.constraints],
            "Notes": list(self.notes),
        }
        yield f"{counted(len(sections['Values']), 'value')}, {counted(len(self.constraints), 'constraint')}."
        for title, lines in sections.items():
            if lines:
                yield f"{title}:"
                yield Table((), lines[:rows], len(lines) - len(lines[:rows]))


def _checked(key: object, size: Any) -> int:
    if not hasattr(size, "__index__") or not 0 <= operator.index(size) <= _LARGEST_SIZE:
        raise ShapeError(f"The size {quoted(key)} must be a whole number from 0 to 2**63 - 1, not {quoted(size)}.")
    return operator.index(size)


def _plain_size(size: Size | None) -> int | str | None:
    return str(size) if isinstance(size, Dim) else size


def _plain_results(results: Mapping[str, ShapeResult]) -> dict[str, Any]:
    return {name: _plain_result(result) for name, result in results.items()}


def _plain_result(result: ShapeResult) -> dict[str, Any]:
    optional = {
        "sparse": result.sparse or None,
        "length": _plain_size(result.length),
        "key": None if result.key is None else dtype_name(result.key),
        "element": _plain_result(result.element) if result.element else None,
    }
    return {
        "kind": result.kind.value,
        "dtype": None if result.dtype is None else dtype_name(result.dtype),
        "shape": None if result.shape is None else [*map(_plain_size, result.shape)],
    } | {name: value for name, value in optional.items() if value is not None}
