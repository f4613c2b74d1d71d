"""How NumPy kernels are registered and bound to nodes.

A kernel is a plain function: inputs by position (None if omitted), attributes by keyword (see
`opset.binding`). It returns one value, or a tuple of at least as many as the node has outputs. It never writes
into an input, and may return a view of one. It refuses with ValueError, whose text completes
"<Operator> node 'name' failed on <input types>: ...".
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from onnxloom.errors import ModelError, RunError, printable
from onnxloom.graph.model import Node
from onnxloom.opset.binding import keywords_for
from onnxloom.opset.registry import Registry
from onnxloom.values import STRING, Value, type_of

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


def bind_kernel(function: Kernel, node: Node) -> Kernel:
    """`function` as a function of the node's inputs alone."""
    try:
        if function in _FACTORIES:
            return function(**keywords_for(function, node, arrays=True))
        keywords = keywords_for(function, node)
    except ValueError as error:
        raise invalid_node(node, error) from None
    return partial(function, **keywords) if keywords else function


def as_results(returned: Any) -> tuple[Value, ...]:
    """What a kernel returned as a tuple, with NumPy's scalars as the 0-d arrays that they stand for."""
    items = returned if type(returned) is tuple else (returned,)
    return tuple(
        np.array(item, STRING) if isinstance(item, str) else np.asarray(item) if np.isscalar(item) else item
        for item in items
    )


def invalid_node(node: Node, cause: object) -> ModelError:
    return ModelError(f"{node} is invalid: {_sentence(cause)}", node=node.name, operator=node.op_type)


def failed_node(node: Node, inputs: list[Value], cause: BaseException) -> RunError:
    types = tuple("none" if value is None else str(type_of(value)) for value in inputs[: len(node.inputs)])
    shown = ", ".join(types[:6]) + (", ..." if len(types) > 6 else "") or "no inputs"
    reason = f"not enough memory. {cause}" if isinstance(cause, MemoryError) else cause
    message = f"{node} failed on {shown}: {_sentence(reason)}"
    return RunError(message, node=node.name, operator=node.op_type, input_types=types)


def _sentence(cause: object) -> str:
    return printable(" ".join(str(cause).split())[:400] or type(cause).__name__).rstrip(".") + "."
