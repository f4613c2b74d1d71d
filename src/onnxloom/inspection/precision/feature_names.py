"""Names a forest's features after the user's columns from which they are computed."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxloom.explanation.owners import Probe, products_with_zero
from onnxloom.graph.model import ML, Model
from onnxloom.kernels.ml.maps import vocabulary_of
from onnxloom.tables.columns.stored import named_inputs, stored_columns
from onnxloom.values import Tensor, Value


class FeatureNames:
    """`values` are all those of one run. `columns` has, for an input that a table fed, the names of its columns."""

    def __init__(self, model: Model, values: Mapping[str, Value], columns: Mapping[str, Sequence[str]]) -> None:
        graph = model.graph
        known: dict[str, Sequence[str]] = {
            info.name: [column.name for column in stored_columns(info)] or columns.get(info.name, ())
            for info in named_inputs(model)
            if info.name in values
        }
        for node in graph.nodes:
            if node.is_op("DictVectorizer", domain=ML):
                known[node.outputs[0]] = [*map(str, vocabulary_of(node).tolist())]
        self._names: list[str | None] = []
        owners: dict[str, Tensor] = {}
        for name, given in known.items():
            if isinstance(value := values[name], np.ndarray):
                shape = value.shape[1:]
                width = math.prod(shape)
                owners[name] = np.broadcast_to(np.arange(width).reshape(shape) + len(self._names), value.shape)
                self._names += given if len(given) == width else [name] if width == 1 else [None] * width
        self._owners = Probe(graph, values, owners, products_with_zero(graph)).owners if any(self._names) else {}

    def of(self, value: str, feature: int) -> str | None:
        """None for a feature that several columns make, or one with no name."""
        if value not in self._owners:
            return None
        owner = int(np.atleast_2d(self._owners[value])[0, feature])
        return self._names[owner] if owner >= 0 else None
