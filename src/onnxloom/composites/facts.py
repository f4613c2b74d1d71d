"""What shape inference knows of the values on a tape, kept up to date as nodes are added."""

from collections import ChainMap
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any

from onnxloom.dims import symbol
from onnxloom.errors import ShapeError
from onnxloom.graph.model import Graph, Node, SparseTensor
from onnxloom.shapes.inference import infer_graph, infer_node
from onnxloom.shapes.result import OnnxKind, ShapeResult
from onnxloom.values import DType, SequenceType, Tensor, TensorType, ValueType

_NOTHING_KNOWN = ShapeResult()


class Facts:
    """Starts from the values of `graph`. The contents of the initializers among `variables` may yet change."""

    def __init__(self, graph: Graph, variables: Iterable[str] = ()) -> None:
        changing = set(variables).difference(graph.input_names)
        known = {
            name: ShapeResult.tensor(t.dtype, t.shape) for name, t in graph.initializers.items() if name in changing
        }
        self.failures: list[ShapeError] = []
        self._results = ChainMap(dict(infer_graph(graph, known, lenient=True)))
        for node in graph.nodes:
            if any(self.shape(name) is None and not self.is_sequence(name) for name in filter(None, node.outputs)):
                self._take_declared_ranks(node, graph)

    def _take_declared_ranks(self, node: Node, graph: Graph) -> None:
        """Where inference gives up, the model's word on a rank is taken. Exporters' sizes are too often wrong."""
        before = {name: self._of(name) for name in node.outputs if name}
        self.add_node(node)
        for name, known in before.items():
            if self.shape(name) is None or known.shape is not None:
                self._results[name] = known
            declared = graph.declared_types.get(name)
            if self.shape(name) is None and isinstance(declared, TensorType) and declared.shape is not None:
                self.declare(name, known.dtype or declared.dtype, (None,) * len(declared.shape))

    def nested(self) -> "Facts":
        """The facts inside a subgraph. What is learnt there, in one branch for instance, stays there."""
        inner = copy(self)
        inner._results = self._results.new_child()
        return inner

    def _of(self, name: str) -> ShapeResult:
        return self._results.get(name, _NOTHING_KNOWN)

    def is_sequence(self, name: str) -> bool:
        return self._of(name).kind is OnnxKind.SEQUENCE

    def holds_tensors(self, name: str) -> bool:
        result = self._of(name)
        return (result.element or _NOTHING_KNOWN if self.is_sequence(name) else result).element is None

    def dtype(self, name: str) -> DType | None:
        return self._of(name).dtype

    def shape(self, name: str) -> tuple[Any, ...] | None:
        return self._of(name).shape

    def contents(self, name: str) -> Tensor | None:
        return self._of(name).array

    def integers(self, name: str) -> Tensor | None:
        array = self.contents(name)
        return array if array is not None and array.dtype.kind in "iub" else None

    def declared_type(self, name: str) -> ValueType | None:
        return self._of(name).to_type()

    def loose_type(self, name: str) -> ValueType | None:
        """The type without symbolic sizes, which runtimes would hold to be the same on every turn of a loop."""
        dtype, shape = self.dtype(name), self.shape(name)
        tensor = TensorType(dtype, shape and tuple(size if isinstance(size, int) else None for size in shape))
        return None if dtype is None else SequenceType(tensor) if self.is_sequence(name) else tensor

    def declare(self, name: str, dtype: DType | None, shape: tuple[Any, ...] | None, sequence: bool = False) -> None:
        sizes = shape and [symbol(f"{name}#{axis}") if size is None else size for axis, size in enumerate(shape)]
        tensor = ShapeResult.tensor(dtype, sizes)
        self._results[name] = ShapeResult.sequence(tensor) if sequence else tensor

    def share_shape(self, name: str, source: str) -> None:
        """Gives `name` the kind and shape of `source`, and its dtype if `name` has none."""
        own, other = self._of(name), self._of(source)
        if other.kind is OnnxKind.SEQUENCE:
            self._results[name] = replace(other, items=None)
        elif own.dtype is None or other.shape not in (None, own.shape):
            shape = own.shape if other.shape is None else other.shape
            self._results[name] = ShapeResult.tensor(own.dtype or other.dtype, shape)

    def add_constant(self, name: str, tensor: Tensor | SparseTensor) -> None:
        self._results[name] = ShapeResult.constant(tensor.dense() if isinstance(tensor, SparseTensor) else tensor)

    def add_node(self, node: Node) -> None:
        try:
            results, _ = infer_node(node, [self._of(n) if n else None for n in (*node.inputs, *node.captured)])
        except ShapeError as error:  # It may stand in a branch that these sizes never take.
            self.failures.append(error)
            results = [_NOTHING_KNOWN] * len(node.outputs)
        self._results.update(zip(node.outputs, results, strict=True))
