"""How NumPy kernels are registered and bound to nodes.

A kernel is a plain function: inputs by position (None if omitted), attributes by keyword (see
`opset.binding`). It returns one value, or a tuple of at least as many as the node has outputs. It never writes
into an input, and may return a view of one. It refuses with ValueError, whose text completes
"<Operator> node 'name' failed on <input types>: ...".
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from onnxloom.errors import ModelError, sentence
from onnxloom.graph.model import Node
from onnxloom.opset.binding import keywords_for
from onnxloom.opset.registry import Registry

Kernel: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Callable[..., Kernel])

kernel = Registry("onnxloom.kernels")
_FACTORIES: set[Kernel] = set()


def kernel_factory(*op_types: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Registers a function that takes only attributes, once at load, and returns the function of the inputs.

    It suits operators with tables to decode or validate. Its lists of numbers come as read-only arrays, and its
    ValueError refuses the model.
    """

    def register(factory: F) -> F:
        _FACTORIES.add(factory)
        return kernel(*op_types, since=since, domain=domain)(factory)

    return register


def bind_kernel(function: Kernel, node: Node, **offered: Any) -> Kernel:
    """`function` as a function of the node's inputs alone."""
    try:
        if function in _FACTORIES:
            return function(**keywords_for(function, node, arrays=True))
        keywords = keywords_for(function, node, **offered)
    except ValueError as error:
        raise invalid_node(node, error) from None
    return partial(function, **keywords) if keywords else function


def invalid_node(node: Node, cause: object) -> ModelError:
    return ModelError(f"{node} is invalid: {sentence(cause)}", node=node.name, operator=node.op_type)
