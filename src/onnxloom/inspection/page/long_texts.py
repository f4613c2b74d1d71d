"""Whole attributes and trees, compressed. The page unpacks one when it is asked for."""

import base64
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxloom.errors import printable
from onnxloom.graph.model import Attribute, Node, SparseTensor
from onnxloom.inspection.views.trees import Rules
from onnxloom.inspection.views.view import is_cut_short
from onnxloom.reports import unescaped
from onnxloom.values import is_float

# A larger initializer, or a larger value of a Constant, is a weight. With those a page would be as large as its model.
_MOST_OF_INITIALIZER, _MOST_OF_CONSTANT = 1 << 12, 1 << 20


class LongTexts:
    """Each method gives the place of a text in `packed`, or None if there is no more to read than the short form."""

    def __init__(self) -> None:
        self.packed: list[str] = []

    def of_attribute(self, attribute: Attribute) -> int | None:
        return self._add(_items(attribute.value), "\n") if is_cut_short(attribute.value) else None

    def of_constant(self, attribute: Attribute) -> int | None:
        return self.of_attribute(attribute) if _size(attribute.value) <= _MOST_OF_CONSTANT else None

    def of_weights(self, tensor: Any) -> int | None:
        return (
            self._add(_items(tensor), "\n") if _size(tensor) <= _MOST_OF_INITIALIZER and is_cut_short(tensor) else None
        )

    def of_trees(self, node: Node) -> int:
        rules = Rules(node)
        return self._add(("\n".join(map(printable, rules.lines(tree))) for tree in range(rules.n_trees)), "\n\n")

    def _add(self, parts: Iterable[str], between: str) -> int:
        self.packed.append(base64.b64encode(zlib.compress(between.join(parts).encode(), 4)).decode())
        return len(self.packed) - 1


def _size(value: Any) -> int:
    return int(getattr(value.values if isinstance(value, SparseTensor) else value, "size", 1))


def _items(value: Any) -> list[str]:
    if isinstance(value, SparseTensor):
        return [f"{at}: {item}" for at, item in zip(value.indices.tolist(), _items(value.values), strict=True)]
    if isinstance(value, tuple):
        return [item for part in value for item in _items(part)]
    if not isinstance(value, np.ndarray):
        return [unescaped(repr(value))]
    flat = value.reshape(-1)
    # NumPy writes the fewest digits that tell a float from its neighbours of the same width.
    return [*map(str, flat)] if is_float(flat.dtype) else [unescaped(repr(item)) for item in flat.tolist()]
