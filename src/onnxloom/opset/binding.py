"""Hands a node's attributes to a plain function as keyword arguments."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from onnxloom.graph.model import Node
from onnxloom.opset.schemas import attributes_of, schema_of

# What a function may ask for besides attributes, by naming it as a keyword-only parameter.
_NODE_FACTS: dict[str, Callable[[Node], Any]] = {
    "n_outputs": lambda node: len(node.outputs),
    "opset": lambda node: node.version,
    "double_outputs": lambda node: node.double_outputs,
    "node": lambda node: node,
}


@lru_cache(maxsize=4096)
def parameters_of(function: Callable[..., Any]) -> tuple[inspect.Parameter, ...]:
    try:
        return tuple(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        return ()


def keywords_for(function: Callable[..., Any], node: Node, *, arrays: bool = False, **offered: Any) -> dict[str, Any]:
    """The keyword arguments of `function` for `node`.

    A parameter takes the attribute of its name, or the schema's default. A positional one does so only if no
    input fills it, so one function serves the opsets before and after an attribute became an input. A
    keyword-only parameter with no value and no default of its own gets None. `**rest` takes all other attributes.
    Lists of numbers are tuples, or read-only arrays if `arrays` is set. `offered` values go to the keyword-only
    parameters of their names.
    """
    attributes, schema = attributes_of(node), schema_of(node)
    keywords: dict[str, Any] = {}
    for position, parameter in enumerate(parameters_of(function)):
        name = parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            keywords |= {key: a.value if arrays else a.plain for key, a in attributes.items()}
        elif name in attributes and (parameter.kind is parameter.KEYWORD_ONLY or position >= len(node.inputs)):
            attribute = attributes.pop(name)
            keywords[name] = attribute.value if arrays else attribute.plain
        elif parameter.kind is parameter.KEYWORD_ONLY:
            if name in _NODE_FACTS:
                keywords[name] = _NODE_FACTS[name](node)
            elif name in offered:
                keywords[name] = offered[name]
            elif parameter.default is parameter.empty:
                if schema is None:
                    raise ValueError(f"it lacks the attribute {name!r} that its kernel requires")
                keywords[name] = None
    return keywords
