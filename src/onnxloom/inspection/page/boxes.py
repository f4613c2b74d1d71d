"""A graph as the page draws it: numbered boxes, each with what it reads, its details, and the boxes inside it."""

import inspect
from collections import ChainMap
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from onnx import defs

from onnxloom.errors import ModelError, printable
from onnxloom.graph.model import Graph, Node
from onnxloom.inspection.page.long_texts import LongTexts
from onnxloom.inspection.page.modules import Module, ModuleMember, by_module
from onnxloom.inspection.page.overlays import Overlays
from onnxloom.inspection.scopes import Path, first_output, subgraphs_of
from onnxloom.inspection.views.trees import forest_size
from onnxloom.inspection.views.view import attribute_text, is_forest, operator_name, tensor_text, type_text
from onnxloom.kernels.registry import kernel
from onnxloom.opset.functions import composites
from onnxloom.opset.schemas import schema_of
from onnxloom.reports import Place, counted

Data = dict[str, Any]


class _Source(NamedTuple):
    """A value as its readers show it. A stored one has no `box`, and may have its `whole` text.

    `constant` is the name of the Constant node that holds it.
    """

    place: Place
    text: str
    box: int | None = None
    whole: int | None = None
    constant: str = ""


class Boxes:
    def __init__(self, graph: Graph, overlays: Overlays) -> None:
        self.all: list[Data] = []
        self.texts, self._overlays = LongTexts(), overlays
        self._box_at: dict[Place, int] = {}
        self._box_named: dict[str, int | None] = {}
        self._places: dict[int, list[Place]] = {}
        self._trees = 0
        self.root = self._graph(graph, (), ChainMap())

    def target(self, place: Place | None) -> list[int] | None:
        """The box that writes the value, or the first to read a stored one; then the tree and split, if any."""
        for depth in range(len(place.path), -1, -1) if place else ():
            assert place is not None
            if (box := self._box_at.get(Place(place.name, place.path[:depth]))) is not None:
                return [box] if place.tree is None or place.split is None else [box, place.tree, place.split]
        return None

    def target_named_in(self, cells: Iterable[str]) -> list[int] | None:
        """For a table that gives no places: the one node that a cell names."""
        return next(([box] for box in map(self._box_named.get, cells) if box is not None), None)

    def _add(self, box: Data) -> int:
        self.all.append(box)
        return len(self.all) - 1

    def _graph(self, graph: Graph, path: Path, outer: ChainMap[str, _Source]) -> list[int]:
        sources, members = outer.new_child(), []
        for name, tensor in graph.initializers.items():
            sources[name] = _Source(Place(name, path), tensor_text(tensor), None, self.texts.of_weights(tensor))
        for name in (name for name in graph.input_names if name not in graph.initializers):
            place, text = Place(name, path), type_text(graph, name)
            box = self._value_box("input", name, text) | self._overlays.of([place])
            number = self._box_at[place] = self._add(box | {"outputs": [_row("", name, text)]})
            sources[name] = _Source(place, text, number)
            members.append(ModuleMember(number, "", []))
        for node in graph.nodes:
            if node.is_op("Constant") and len(node.attributes) == 1 and not self._overlays.has_problem(node, path):
                (value,), name = node.attributes.values(), first_output(node)
                whole = self.texts.of_constant(value)
                sources[name] = _Source(Place(name, path), attribute_text(value), None, whole, node.name)
                continue
            read = [source.box for source in map(sources.get, node.reads) if source and source.box is not None]
            members.append(
                ModuleMember(self._node_box(graph, node, path, sources), node.name or first_output(node), read)
            )
        ends = []
        for name in graph.output_names:
            source = sources.get(name) or _Source(Place(name, path), "?")
            box = self._value_box("output", name, source.text) | {"inputs": [_input_row("", name, source)]}
            ends.append(self._add(box | self._overlays.of([source.place], is_copy=True)))
        return [*map(self._folded, by_module(members)), *ends]

    def _value_box(self, kind: str, name: str, text: str) -> Data:
        return {"kind": kind, "title": printable(name), "name": kind, "type": printable(text)}

    def _node_box(self, graph: Graph, node: Node, path: Path, sources: ChainMap[str, _Source]) -> int:
        bodies = [
            {"title": printable(name), "boxes": self._graph(body, inner, sources)}
            for name, body, inner in subgraphs_of(node, path)
        ]
        number, (input_roles, output_roles) = len(self.all), _roles(node)
        read = [*zip(input_roles, node.inputs, strict=True), *(("captured", name) for name in node.captured)]
        inputs = [_input_row(role, name, sources.get(name)) for role, name in read]
        for source in filter(None, map(sources.get, node.reads)):
            self._box_at.setdefault(source.place, number)
        written = {name: type_text(graph, name) for name in node.outputs if name}
        for name, text in written.items():
            sources[name] = _Source(Place(name, path), text, number)
            self._box_at[Place(name, path)] = number
        if node.name:
            self._box_named[node.name] = None if node.name in self._box_named else number
        self._places[number] = [Place(name, path) for name in written or [""]]
        box = {
            "kind": "node",
            "title": printable(operator_name(node)),
            "name": "" if node.name == node.op_type else printable(node.name),
            "type": printable(", ".join(written.values())),
            "inputs": inputs,
            "outputs": [
                _row(r, name, written[name]) for r, name in zip(output_roles, node.outputs, strict=True) if name
            ],
            "attributes": [
                _row(name, "", attribute_text(attribute)) | {"whole": self.texts.of_attribute(attribute)}
                for name, attribute in node.attributes.items()
                if not attribute.graphs
            ],
            "bodies": bodies,
            "forest": self._forest(node) if is_forest(node) else None,
        }
        return self._add(box | self._overlays.of(self._places[number]))

    def _forest(self, node: Node) -> Data | None:
        try:
            size = forest_size(node)
        except ModelError:
            return None
        first, self._trees = self._trees, self._trees + size.trees
        text = f"{counted(size.trees, 'tree')} of depth {size.depth}, {size.splits:,} splits, {size.leaves:,} leaves"
        return {"text": text, "first": first, "count": size.trees, "rules": self.texts.of_trees(node)}

    def _folded(self, item: Module | ModuleMember) -> int:
        if isinstance(item, ModuleMember):
            return item.box
        inside = [*map(self._folded, item.items)]
        members = item.members()
        box = {
            "kind": "module",
            "title": printable(item.title),
            "name": printable(item.name),
            "type": counted(len(members), "node"),
            "bodies": [{"title": "", "boxes": inside}],
        }
        return self._add(box | self._overlays.of_module([place for m in members for place in self._places[m.box]]))


def _row(role: str, name: str, text: str) -> Data:
    return {"role": printable(role), "name": printable(name), "text": printable(text)}


def _input_row(role: str, name: str, source: _Source | None) -> Data:
    if source is None:
        return _row(role, name, "?" if name else "omitted")
    constant = {"constant": printable(source.constant)} if source.constant else {}
    return _row(role, name, source.text) | {"from": source.box, "whole": source.whole, **constant}


def _roles(node: Node) -> tuple[list[str], list[str]]:
    """What the schema calls each input and output. For a vendor's operator, its kernel's parameters stand in."""
    if (schema := schema_of(node)) and schema.standard:
        many = defs.OpSchema.FormalParameterOption.Variadic
        inputs, outputs = (
            [(formal.name, formal.option == many) for formal in formals]
            for formals in (schema.standard.inputs, schema.standard.outputs)
        )
    else:
        function = getattr(composites.find(node), "function", None) or kernel.find(node)
        parameters = inspect.signature(function).parameters.values() if schema and function else ()
        by_position = takewhile(lambda p: p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD), parameters)
        inputs, outputs = [(p.name.strip("_"), p.kind == p.VAR_POSITIONAL) for p in by_position], []
    return _spread(inputs, len(node.inputs)), _spread(outputs, len(node.outputs))


def _spread(formals: Sequence[tuple[str, bool]], count: int) -> list[str]:
    names = [name for name, is_variadic in formals if not is_variadic]
    rest = next((name for name, is_variadic in formals if is_variadic), None)
    return [*names, *(f"{rest}[{at - len(names)}]" if rest else str(at) for at in range(len(names), count))][:count]
