"""What the expansions of ai.onnx.ml nodes share: their inputs, weights and scores, as standard operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from onnxloom.graph.builder import GraphBuilder, make_node
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import PRIVATE, Node
from onnxloom.kernels.ml.scores import ZERO_SCORE, ScoreHead
from onnxloom.opset.ml_attributes import INT64, score_dtype, stored_name, working_dtype
from onnxloom.values import STRING, DType, Tensor, TensorType

TreeScores: TypeAlias = Callable[[GraphBuilder, Node, str], str]
Weight: TypeAlias = Callable[[str, Tensor], str]


class NoExpansionError(Exception):
    """The node is left to its kernel."""


@dataclass(frozen=True)
class Expansion:
    """One node being rewritten. Methods take and give the names of values."""

    node: Node
    builder: GraphBuilder
    input_types: Sequence[TensorType]
    tree_scores: TreeScores
    supply_weight: Weight | None

    @property
    def dtype(self) -> DType:
        """The type that the node computes in."""
        return working_dtype(self.node, self.input_dtype())

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.builder.op(op_type, *inputs, **attributes)

    def foreign_op(self, op_type: str, x: str, domain: str, version: int, **attributes: Any) -> str:
        """Adds a node of a domain that the builder need not know."""
        output = self.builder.names.fresh(op_type.lower())
        self.builder.nodes.append(make_node(op_type, [x], [output], version, domain, **attributes))
        return output

    def number(self, value: ArrayLike, dtype: DType | None = None) -> str:
        return self.builder.constant(np.asarray(value, dtype or self.dtype, order="C"))

    def integers(self, value: ArrayLike) -> str:
        return self.number(value, INT64)

    def cast(self, value: str, source: DType, target: DType) -> str:
        return value if source == target else self.op("Cast", value, to=code_of(target))

    def reduce(self, op_type: str, value: str, axis: int, keepdims: int) -> str:
        return self.op(op_type, value, self.integers([axis]), keepdims=keepdims)

    def input_dtype(self, position: int = 0) -> DType:
        dtype = self.input_types[position].dtype
        if dtype is None:
            raise NoExpansionError
        return dtype

    def input_shape(self, position: int = 0) -> tuple[int | None, ...]:
        shape = self.input_types[position].shape
        if shape is None:
            raise NoExpansionError
        return tuple(size if isinstance(size, int) else None for size in shape)

    def features(self, width: int | None = None, dtype: DType | None = None, position: int = 0) -> str:
        """A numeric input, cast to `dtype` or the working type. The kernel words the refusal of a wrong `width`."""
        given = self.input_dtype(position)
        if given == STRING or (width is not None and self.input_shape(position)[-1:] not in ((width,), (None,))):
            raise NoExpansionError
        return self.cast(self.node.inputs[position], given, dtype or self.dtype)

    def rows(self, width: int | None = None, dtype: DType | None = None, position: int = 0) -> str:
        """`features` as a matrix."""
        rank, x = len(self.input_shape(position)), self.features(width, dtype, position)
        if rank not in (1, 2):
            raise NoExpansionError
        return x if rank == 2 else self.op("Unsqueeze", x, self.integers([0]))

    def weight(self, name: str, positions: Tensor | None = None, dtype: DType | None = None) -> str:
        """A list attribute that could be trained, laid out by `positions`. The position past its end holds zero."""
        name, dtype = stored_name(self.node, name), dtype or self.dtype
        stored = self.node.attributes[name].value.reshape(-1)
        if self.supply_weight is None or stored.dtype.kind != "f":
            return self.number(stored if positions is None else np.append(stored, 0)[positions], dtype)
        flat = self.cast(self.supply_weight(name, stored), stored.dtype, dtype)
        if positions is None or np.array_equal(positions, np.arange(stored.size)):
            return flat
        if np.array_equal(positions.T.reshape(-1), np.arange(stored.size)):
            return self.op("Transpose", self.op("Reshape", flat, self.integers(positions.T.shape)))
        return self.op("Gather", self.op("Concat", flat, self.number([0], dtype), axis=0), self.integers(positions))

    def result(self, value: str) -> str:
        """A value of the working type, as the node's float output."""
        return self.cast(value, self.dtype, score_dtype(self.node))

    def finish(self, head: ScoreHead, z: str, dtype: DType, ranking: str | None = None) -> tuple[str, ...]:
        """As `ScoreHead.finish`, for scores `z` that have their base values and are of type `dtype`."""
        if head.pair_total is not None:
            first = self.op("Sub", self.number(head.pair_total, dtype), z) if head.pair_total else self.op("Neg", z)
            z = self.op("Concat", first, z, axis=1)
        scores = self._transformed(head.transform, z, dtype)
        if head.labels is None:
            return (scores,)
        best = self.op("ArgMax", ranking or z, axis=1, keepdims=0)
        return self.op("Gather", self.builder.constant(head.labels, stem="labels"), best), scores

    def _transformed(self, transform: str, z: str, dtype: DType) -> str:
        if transform == "NONE":
            return z
        if transform == "LOGISTIC":
            return self.op("Sigmoid", z)
        if transform == "SOFTMAX":
            return self.op("Softmax", z, axis=1)
        if transform == "PROBIT":
            return self.foreign_op("Probit", z, PRIVATE, 1)
        zero = self.op("LessOrEqual", self.op("Abs", z), self.number(ZERO_SCORE, dtype))
        masked = self.op("Where", zero, self.number(np.finfo(dtype).min, dtype), z)
        return self.op("Where", zero, self.number(0, dtype), self.op("Softmax", masked, axis=1))
