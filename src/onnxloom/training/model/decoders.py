"""A decoder's cache, which is empty whenever it is trained."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from onnxloom.composites.facts import Facts
from onnxloom.errors import quoted
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.opset.prepare import prepare_model
from onnxloom.state.updates import find_updates, token_shape
from onnxloom.training.errors import TrainingError
from onnxloom.training.loss.arithmetic import builder_beside
from onnxloom.values import TensorType

_PAST, _PRESENT, _USES_CACHE = "past_key_values", "present", "use_cache_branch"


def with_empty_cache(model: Model) -> Model:
    """Its `past_key_values.*` are no longer inputs, and hold no tokens."""
    graph = model.graph
    pasts = _cache_types(model)
    inputs = tuple(info for info in graph.inputs if info.name not in (*pasts, _USES_CACHE))
    if not (pasts and inputs):
        return model
    builder = builder_beside(graph)
    batch = builder.op("Shape", inputs[0].name, end=1)
    for name, declared in pasts.items():
        assert declared.shape
        # The last open axis counts the tokens, and any before it the samples.
        batches = [axis for axis, size in enumerate(declared.shape) if not isinstance(size, int)][:-1]
        sizes = [
            batch if axis in batches else builder.constant([size if isinstance(size, int) else 0], np.int64)
            for axis, size in enumerate(declared.shape)
        ]
        zero = builder.constant(0, declared.dtype)
        builder.alias(builder.op("Expand", zero, builder.op("Concat", *sizes, axis=0)), name)
    if _USES_CACHE in graph.input_names:
        builder.alias(builder.constant([False]), _USES_CACHE)
    initializers = {**graph.initializers, **builder.initializers}
    graph = replace(graph, nodes=(*builder.nodes, *graph.nodes), inputs=inputs, initializers=initializers)
    return replace(model, graph=graph)


def _cache_types(model: Model) -> dict[str, TensorType]:
    """Some exporters leave the size of a head open too. The new tokens that join the cache then tell it."""
    types = {i.name: i.type for i in model.graph.inputs if _is_cache(i) and isinstance(i.type, TensorType)}
    if all(sum(not isinstance(size, int) for size in declared.shape or ()) <= 2 for declared in types.values()):
        return types
    graph = prepare_model(model).graph
    facts, pairs = Facts(graph), {name: name.replace(_PAST, _PRESENT, 1) for name in types}
    for update in chain.from_iterable(find_updates(graph, pairs, ()).values()):
        declared, new = types[update.past], token_shape(update, facts) or ()
        if declared.shape and len(new) == len(declared.shape):
            sizes = (known if isinstance(known, int) else size for size, known in zip(declared.shape, new, strict=True))
            types[update.past] = replace(declared, shape=tuple(sizes))
    return types


def has_cache(model: Model) -> bool:
    return any(map(_is_cache, model.graph.inputs))


def check_no_cache(x: Any, inputs: tuple[ValueInfo, ...]) -> None:
    """Tokens in a cache that is not among `inputs` would be ignored."""
    for name in x if isinstance(x, Mapping) else ():
        is_ignored = str(name).startswith(_PAST) and all(info.name != name for info in inputs)
        if is_ignored and np.size(x[name]):
            raise TrainingError(
                f"X holds tokens in {quoted(name)}. A decoder is tuned with an empty cache: leave it out."
            )


def _is_cache(info: ValueInfo) -> bool:
    shape = info.type.shape if isinstance(info.type, TensorType) else None
    return info.name.startswith(_PAST) and any(not isinstance(size, int) for size in (shape or ())[1:])
