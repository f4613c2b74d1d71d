"""A model as the text, DOT and HTML views take it, and the short forms of its parts that they share."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto

from onnxloom.errors import OnnxLoomError
from onnxloom.forests.table import TREE_OPERATORS
from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.mapped import Skimmed, check_readable
from onnxloom.graph.model import ML, Attribute, Graph, Model, Node, SparseTensor
from onnxloom.inspection.scopes import first_output, nodes_of
from onnxloom.opset.functions import has_schema_body
from onnxloom.opset.prepare import prepare_model
from onnxloom.passes.annotate import with_types
from onnxloom.reports import Place, stored_number, unescaped
from onnxloom.runtime.planner import Planner
from onnxloom.values import TensorType, ValueType, type_of

_MOST_ITEMS = 8
_LONGEST_STRING = 60


@dataclass(frozen=True)
class View:
    """`model` has its functions inlined and its types inferred, unless it is invalid: then `problem` says why.

    `faults` has the message for each node that is to blame.
    """

    model: Model
    n_functions: int
    file_bytes: int | None
    problem: str | None = None
    faults: dict[Place, str] = field(default_factory=dict)


def view_of(source: ModelSource | Model | View) -> View:
    if isinstance(source, View):
        return source
    model = load_model(source, mapper=Skimmed)
    on_disk = Path(source).stat().st_size if isinstance(source, str | os.PathLike) else None
    sizes = len(model.functions), len(source) if isinstance(source, bytes) else on_disk
    planner = Planner({})
    try:
        prepared = prepare_model(model)
        model = replace(prepared, graph=with_types(prepared.graph))
        planner.check_supported(model.graph)
    except OnnxLoomError as error:
        # A model that cannot run is one that people most need to read.
        faults = {
            Place(first_output(node), path): str(error)
            for node, path in nodes_of(model.graph)
            if str(node) in str(error)
            or not (planner.function_for(node) or has_schema_body(node) or model.function_called_by(node))
        }
        return View(model, *sizes, str(error), faults)
    return View(model, *sizes)


def is_forest(node: Node) -> bool:
    return node.is_op(*TREE_OPERATORS, domain=ML)


def operator_name(node: Node) -> str:
    """With its domain, unless that is one of ONNX's two."""
    return node.op_type if node.domain in ("", ML) else f"{node.domain}.{node.op_type}"


def stored_type(tensor: Any) -> ValueType:
    return TensorType(tensor.dtype, tensor.shape, True) if isinstance(tensor, SparseTensor) else type_of(tensor)


def type_text(graph: Graph, name: str) -> str:
    """The type of a value that `graph` defines, or "?"."""
    if name in graph.initializers and name not in graph.declared_types:
        return str(stored_type(graph.initializers[name]))
    return str(graph.declared_types.get(name, "?"))


def tensor_text(tensor: Any) -> str:
    """A stored tensor's type and its first few elements."""
    if isinstance(tensor, SparseTensor):
        return f"{stored_type(tensor)} with {tensor.values.size:,} stored"
    check_readable(tensor)
    first = tensor.flat[: _MOST_ITEMS + 1].tolist()
    # A float64 may hold a float32's value, whose short form would be another float64.
    texts = [repr(item).removesuffix(".0") if tensor.dtype == np.float64 else _item_text(item) for item in first]
    items = ", ".join(texts[:_MOST_ITEMS]) + ", ..." * (len(first) > _MOST_ITEMS)
    return f"{type_of(tensor)} {{{items}}}"


def attribute_text(attribute: Attribute) -> str:
    """The value, cut short if it is long."""
    if attribute.reference:
        return f"@{attribute.reference}"
    value = attribute.value
    if attribute.kind not in (AttributeProto.INTS, AttributeProto.FLOATS) and not isinstance(value, tuple):
        return _item_text(value)
    first = value if len(value) <= _MOST_ITEMS else value[:3]
    items = ", ".join(map(_item_text, first.tolist() if isinstance(first, np.ndarray) else first))
    return f"[{items}]" if len(first) == len(value) else f"[{items}, ... {len(value):,} in all]"


def is_cut_short(value: Any) -> bool:
    """Whether the short form of a stored tensor or an attribute's value leaves something out."""
    if isinstance(value, np.ndarray):
        return value.size > _MOST_ITEMS or (value.dtype.kind == "O" and any(map(is_cut_short, value.flat)))
    if isinstance(value, tuple):
        return len(value) > _MOST_ITEMS or any(map(is_cut_short, value))
    return isinstance(value, SparseTensor) or (isinstance(value, str) and len(value) > _LONGEST_STRING)


def _item_text(item: Any) -> str:
    if isinstance(item, np.ndarray | SparseTensor):
        return tensor_text(item)
    if isinstance(item, str):
        return unescaped(repr(item[:_LONGEST_STRING])) + "..." * (len(item) > _LONGEST_STRING)
    return f"graph {item.name!r}" if isinstance(item, Graph) else stored_number(item)
