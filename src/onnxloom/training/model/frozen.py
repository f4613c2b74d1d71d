"""Large frozen matrices as feeds, so that one copy of each serves the whole of a fit.

As constants, they would be packed for the forward pass, again for the backward pass, and again for the holdout's loss.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from onnxloom.graph.builder import Names, make_node
from onnxloom.graph.model import MICROSOFT, Graph, Model, Node, ValueInfo
from onnxloom.graph.rewrite import redirect
from onnxloom.values import Tensor, TensorType

_FEWEST_FED = 1 << 16
# Their kernels read a feed where it lies. Other work on constants is better done once, when they are compiled.
_READERS = ("MatMul", "Gemm", "Gather", "Shape")
_VIEWS = ("Transpose", "Slice", "Identity", "Cast")


def with_fed_matrices(model: Model) -> tuple[Model, dict[str, Tensor]]:
    """The model with more inputs, after its own, and their values. No array is copied."""
    graph, matrices, packed = model.graph, _large_matrices(model.graph), _unpacked_weights(model.graph)
    if not (matrices or packed):
        return model, {}
    names, feeds, transposes = Names(graph), {}, []
    for name, value in matrices.items():
        if value.flags.c_contiguous:
            feeds[name] = value
        else:
            # A tied copy is a view of its embedding.
            feeds[source := names.fresh(f"{name}:transposed")] = np.ascontiguousarray(value.T)
            transposes.append(make_node("Transpose", [source], [name], model.opsets[""]))
    twins = {name: names.fresh(f"{name}:fed") for name in packed}
    feeds |= {twin: graph.constant(name) for name, twin in twins.items()}
    nodes = (node if _is_block_product(node) else redirect(node, twins) for node in _constants_last(graph))
    inputs = (ValueInfo(name, TensorType(value.dtype, value.shape)) for name, value in feeds.items())
    graph = replace(
        graph,
        nodes=(*transposes, *nodes),
        inputs=(*graph.inputs, *inputs),
        initializers={name: value for name, value in graph.initializers.items() if name not in matrices},
    )
    return replace(model, graph=graph), feeds


def count_frozen(graph: Graph) -> int:
    """The numbers in the large matrices of floats, and the bytes of the packed ones."""
    packed = (graph.initializers.get(node.inputs[1]) for node in graph.nodes if _is_block_product(node))
    return sum(value.size for value in (*_large_matrices(graph).values(), *packed) if isinstance(value, np.ndarray))


def _large_matrices(graph: Graph) -> dict[str, Tensor]:
    """The constants of floats that only products and look-ups read."""
    readers = defaultdict[str, list[Node]](list)
    for node in graph.nodes:
        for name in node.reads:
            readers[name].append(node)

    def is_read_in_place(name: str) -> bool:
        return all(
            node.is_op(*_READERS) or (node.is_op(*_VIEWS) and is_read_in_place(node.outputs[0]))
            for node in readers[name]
        )

    inputs = set(graph.input_names)
    return {
        name: value
        for name, value in graph.initializers.items()
        if isinstance(value, np.ndarray) and value.ndim == 2 and value.size >= _FEWEST_FED and value.dtype.kind == "f"
        if name not in inputs and is_read_in_place(name)
    }


def _unpacked_weights(graph: Graph) -> list[str]:
    """Those of a MatMulNBits that its gradient unpacks. From constants, the floats would be made once, and all kept."""
    read = {name for node in graph.nodes if not _is_block_product(node) for name in node.reads}
    weights = dict.fromkeys(node.inputs[1] for node in graph.nodes if _is_block_product(node))
    return [name for name in weights if name in read and name in graph.initializers]


def _constants_last(graph: Graph) -> Iterator[Node]:
    """The nodes, with work on constants put off until it is read, so that few matrices are unpacked at a time."""
    constants, waiting = set(graph.initializers).difference(graph.input_names), dict[str, Node]()

    def needed_for(names: Iterable[str]) -> Iterator[Node]:
        for name in names:
            if (node := waiting.pop(name, None)) is not None:
                yield from needed_for(node.reads)
                yield node

    for node in graph.nodes:
        if len(node.outputs) == 1 and constants.issuperset(node.reads):
            constants.add(node.outputs[0])
            waiting[node.outputs[0]] = node
        else:
            yield from needed_for(node.reads)
            yield node
    yield from needed_for([*waiting])


def _is_block_product(node: Node) -> bool:
    return node.is_op("MatMulNBits", domain=MICROSOFT)
