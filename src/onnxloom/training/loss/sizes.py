"""Which sizes of a batch stay symbolic, so that one compiled step serves every batch size and length."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TypeAlias

from onnxloom.composites.facts import Facts
from onnxloom.composites.tape import Tape
from onnxloom.graph.builder import Names
from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.tables.batches import with_open_rows
from onnxloom.training.data.rows import Rows
from onnxloom.training.model.flow import downstream
from onnxloom.values import TensorType

# The inputs that take a batch of examples. Batches with equal signatures run the same code.
Signature: TypeAlias = tuple[ValueInfo, ...]
# None is a size that may change from batch to batch.
Sizes: TypeAlias = tuple[int | None, ...]


def inferred_sizes(graph: Graph, names: Iterable[str]) -> dict[str, Sizes]:
    """For those of `names` whose rank is known, with any number of samples."""
    graph = replace(graph, inputs=tuple(map(with_open_rows, graph.inputs)))
    tape = Tape(0, Names(), Facts(graph))
    shapes = {name: tape.var(name).known_shape for name in names}
    return {
        name: tuple(size if isinstance(size, int) else None for size in shape)
        for name, shape in shapes.items()
        if shape is not None
    }


def are_by_token(scores: Sizes) -> bool:
    """Whether a sample's scores have a row for each of any number of tokens, which may be one."""
    return len(scores) == 2 and scores[0] is None


class OpenSizes:
    """The axes of a graph's values that its inputs leave open."""

    def __init__(self, graph: Graph, weights: Collection[str], *, has_fixed_batch: bool) -> None:
        sizes = inferred_sizes(graph, [*graph.input_names, *graph.initializers, *graph.producers])
        moving = downstream(graph.nodes, weights)
        # A Squeeze with no axes has a rank only once the sizes are known, and gradients need ranks.
        loses_rank = any(
            name in moving and name not in sizes and all(read in sizes for read in node.reads)
            for node in graph.nodes
            for name in node.outputs
        )
        self._has_open_rows = not (has_fixed_batch or loses_rank)
        has_lengths = any(None in sizes.get(name, ())[1:] for name in graph.input_names)
        self._sizes = sizes if has_lengths and not loses_rank else {}
        self._known = sizes

    def whole(self, name: str) -> Sizes:
        return self._known.get(name, ())

    def of(self, name: str) -> Sizes:
        """Those of one sample, or none if the rank is unknown."""
        return self.whole(name)[1:]

    def add(self, name: str, sizes: Sizes) -> None:
        """Adds a value that the graph lacks, such as a target, with the sizes of one sample."""
        if self._sizes:
            self._sizes[name] = (None, *sizes)

    def signature(self, examples: Rows, batch: int) -> Signature:
        """Open axes of one size share a symbol, which proves to the gradient that none of them is broadcast."""
        symbols: dict[int, str] = {}
        inputs = []
        for name, values in examples.items():
            shape: list[int | str] = ["batch" if self._has_open_rows else batch, *values.shape[1:]]
            for axis, known in enumerate(self._sizes.get(name, ())[: values.ndim]):
                if axis and known is None and values.shape[axis] > 1:
                    shape[axis] = symbols.setdefault(values.shape[axis], f"length{len(symbols)}")
            inputs.append(ValueInfo(name, TensorType(values.dtype, tuple(shape))))
        return tuple(inputs)
