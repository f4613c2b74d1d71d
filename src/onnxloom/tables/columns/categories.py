"""Warns of text that nearly spells one of a model's categories, which the model would silently take as unknown."""

import unicodedata
import warnings
from collections import defaultdict

import pyarrow.compute as pc

from onnxloom.errors import quoted
from onnxloom.graph.model import ML, Graph, Node
from onnxloom.tables.columns.cells import is_text, plain
from onnxloom.tables.columns.rows import Rows
from onnxloom.values import STRING, TensorType

_MOVERS = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Concat", "Gather", "Slice", "Split")
_CATEGORY_ATTRIBUTES = ("cats_strings", "keys_strings", "classes_strings")


class CategoryCheck:
    """Text is never changed: the model's answer must be its source library's. Each column warns once."""

    def __init__(self, graph: Graph) -> None:
        self._known = _categories(graph)
        self._by_key = {name: {_key(text): text for text in sorted(known)} for name, known in self._known.items()}
        self._warned: set[str] = set()

    def check(self, rows: Rows) -> None:
        for info, positions in rows.binding.inputs:
            for position in positions if info.name in self._known else ():
                if rows.binding.names[position] not in self._warned:
                    self._check_column(rows, position, info.name)

    def _check_column(self, rows: Rows, position: int, input_name: str) -> None:
        column, name = plain(rows.columns[position]), rows.binding.names[position]
        for text in pc.unique(column).drop_null().to_pylist() if is_text(column.type) else ():
            if text not in self._known[input_name] and (near := self._by_key[input_name].get(_key(text))):
                self._warned.add(name)
                place = rows.place(rows.first + pc.index(column, text).as_py())
                # Where the two look the same, show how they differ.
                show = ascii if unicodedata.normalize("NFC", text) == unicodedata.normalize("NFC", near) else quoted
                message = f"the model knows {show(near)} but not {show(text)}, which it takes as a new category"
                warnings.warn(f"In {place}, column {quoted(name)}: {message}.", stacklevel=1)
                return


def _key(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip().rstrip(".")


def _categories(graph: Graph) -> dict[str, set[str]]:
    """For each text input, the categories of the encoders that it reaches unchanged."""
    texts = [info.name for info in graph.inputs if isinstance(info.type, TensorType) and info.type.dtype == STRING]
    origins = {name: {name} for name in texts}
    known: dict[str, set[str]] = defaultdict(set)
    for node in graph.nodes if texts else ():
        reached = set[str]().union(*(origins.get(name, ()) for name in node.inputs))
        if reached and (node.is_op(*_MOVERS) or node.is_op("ArrayFeatureExtractor", domain=ML)):
            origins |= dict.fromkeys(node.outputs, reached)
        elif reached and (categories := _listed_in(node)):
            for name in reached:
                known[name].update(categories)
    return dict(known)


def _listed_in(node: Node) -> list[str]:
    return [text for key in _CATEGORY_ATTRIBUTES if key in node.attributes for text in node.attributes[key].value]
