"""Runs the kernels of a forest's Shapley values, each as a model of one private node."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from onnx import AttributeProto

from onnxloom.compiler.routines.shapley_call import LANES, scratch_bytes
from onnxloom.forests.shapley_plan import TABLED_SLOTS, Member, make_plan, numbers_of
from onnxloom.graph.builder import make_node
from onnxloom.graph.model import PRIVATE, Attribute, Graph, Model, ValueInfo
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import Tensor, TensorType

_MOST_BLOCK_ROWS, _MOST_BLOCK_CELLS = 1024, 1 << 20
# In cycles. Ctrl-C gets through between blocks.
_TABLED_LEAF, _SCANNED_LEAF, _MOST_BLOCK_WORK = 4, 30, 2_000_000_000


class ForestValues:
    """`background` is a float32 or float64 matrix of the forests' features. Raises UnplannableError."""

    def __init__(
        self,
        forests: Sequence[Member],
        player_of: Tensor,
        n_players: int,
        background: Tensor,
        threads: int | None,
        engine: str = "compiled",
    ) -> None:
        self._plan = make_plan(forests, player_of, n_players, background.dtype)
        self._shape, self._options = (forests[0].mixing.shape[1], n_players), (engine, threads)
        numbers = numbers_of(self._plan.memory)
        n_scanned = numbers["n_leaves"] - numbers["n_tabled"]
        work = 1 + numbers["n_tabled"] * _TABLED_LEAF + n_scanned * (_SCANNED_LEAF + len(background) // 4)
        fitting = min(_MOST_BLOCK_CELLS // (numbers["n_cells"] + numbers["n_columns"]), _MOST_BLOCK_WORK // work)
        rows = min(max(fitting // LANES * LANES, LANES), _MOST_BLOCK_ROWS)
        self._sizes = {"scratch_bytes": scratch_bytes(numbers, rows, len(background)), "block_rows": rows, "work": work}
        self._feeds = {"background": background, "plan": self._plan.memory}
        tables = np.zeros((1, TABLED_SLOTS), np.float32)
        if numbers["n_entries"]:
            (tables,) = self._session(self._feeds, numbers["n_entries"]).run(None, self._feeds)
        self._feeds["tables"] = tables

    @cached_property
    def _values(self) -> InferenceSession:
        return self._session(self._feeds | {"x": self._feeds["background"]}, math.prod(self._shape))

    def __getstate__(self) -> dict[str, Any]:
        """A session pickles its model as a file, which cannot hold the private node."""
        return {name: value for name, value in vars(self).items() if name != "_values"}

    def __call__(self, x: Tensor) -> Tensor:
        """The values as [rows, players, outputs]."""
        (values,) = self._values.run(None, self._feeds | {"x": x})
        values *= self._plan.unit
        return values.reshape(len(x), *self._shape).transpose(0, 2, 1)

    def _session(self, feeds: dict[str, Tensor], size: int) -> InferenceSession:
        patterns = Attribute(AttributeProto.STRING, self._plan.patterns)
        node = make_node(
            "ForestShapley", feeds, ["result"], 1, PRIVATE, "", patterns=patterns, size=size, **self._sizes
        )
        inputs = (ValueInfo(name, TensorType(feed.dtype, (name, *feed.shape[1:]))) for name, feed in feeds.items())
        model = Model(Graph((node,), tuple(inputs), (ValueInfo("result"),)), {PRIVATE: 1})
        return InferenceSession(model, engine=self._options[0], threads=self._options[1])
