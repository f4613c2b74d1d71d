"""Operator schemas: which attributes a node may have, their defaults, and how many values it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, defs

from onnxloom.errors import ModelError, quoted
from onnxloom.graph.builder import make_attribute
from onnxloom.graph.load import Reader
from onnxloom.graph.model import MICROSOFT, Attribute, Node
from onnxloom.opset.contrib import CONTRIB, UNBOUNDED, UNSUPPORTED_VALUES, Absent, Only

# Converters write numbers of either kind here, and the meaning is plain.
_INTERCHANGEABLE = ({AttributeProto.INT, AttributeProto.FLOAT}, {AttributeProto.INTS, AttributeProto.FLOATS})
# As in NumPy.
_MOST_AXES = 64


@dataclass(frozen=True)
class Schema:
    """`standard` is onnx's own schema, which vendor operators lack."""

    since: int
    kinds: Mapping[str, int]
    defaults: Mapping[str, Attribute]
    required: frozenset[str]
    inputs: range
    outputs: range
    standard: defs.OpSchema | None = field(default=None, repr=False)


@cache
def newest_opsets() -> dict[str, int]:
    """The newest version of each domain that has schemas."""
    return {domain: last for domain, (_, last) in defs.C.schema_version_map().items()} | {MICROSOFT: 1}


def schema_of(node: Node) -> Schema | None:
    return find_schema(node.domain, node.op_type, node.version)


@cache
def find_schema(domain: str, op_type: str, version: int) -> Schema | None:
    if not (0 < version <= newest_opsets().get(domain, 0) and defs.has(op_type, version, domain)):
        return _contrib_schema(domain, op_type) if (domain, op_type) in CONTRIB else None
    standard = defs.get_schema(op_type, version, domain)
    attributes = standard.attributes
    return Schema(
        standard.since_version,
        {name: a.type.value for name, a in attributes.items()},  # type: ignore[attr-defined]
        {name: Reader({}).attribute(a.default_value) for name, a in attributes.items() if a.default_value.type},
        frozenset(name for name, attribute in attributes.items() if attribute.required),
        range(standard.min_input, standard.max_input + 1),
        range(standard.min_output, standard.max_output + 1),
        standard,
    )


def _contrib_schema(domain: str, op_type: str) -> Schema:
    inputs, outputs, attributes = CONTRIB[domain, op_type]
    absent = {name: value for name, value in attributes.items() if isinstance(value, Absent)}
    plain = {name: value.default if isinstance(value, Only) else value for name, value in attributes.items()}
    defaults = {name: make_attribute(value) for name, value in plain.items() if name not in absent}
    kinds = {name: value.kind for name, value in (absent | defaults).items()}
    return Schema(1, kinds, defaults, frozenset(name for name in absent if absent[name].required), inputs, outputs)


def attributes_of(node: Node) -> dict[str, Attribute]:
    """The node's attributes, with the schema's defaults for the rest."""
    schema = schema_of(node)
    return {**(schema.defaults if schema else {}), **node.attributes}


def attribute_value(node: Node, name: str, default: Any = None) -> Any:
    """One attribute as plain Python: the node's, else the schema's default, else `default`."""
    attribute = node.attributes.get(name)
    if attribute is None and (schema := schema_of(node)):
        attribute = schema.defaults.get(name)
    return default if attribute is None else attribute.plain


def check_against_schema(node: Node, schema: Schema) -> None:
    """Raises ModelError if the node's attributes, inputs or outputs are not those of its operator."""
    fault = (
        _attribute_fault(node, schema)
        or _arity_fault(node, schema)
        or _value_fault(node, schema)
        or (None if schema.standard else _gap(node, schema))
    )
    if fault:
        raise ModelError(f"{node} {fault}.", node=node.name, operator=node.op_type)


def _gap(node: Node, schema: Schema) -> str | None:
    """What the node uses of a vendor's operator that is not supported here."""
    key = node.domain, node.op_type
    for name, attribute in node.attributes.items():
        if isinstance(allowed := CONTRIB[key][2].get(name), Only) and attribute.plain not in allowed:
            return f"sets {quoted(name)} to {quoted(attribute.plain)}, which is not supported"
    sides = ("input", node.inputs, schema.inputs), ("output", node.outputs, schema.outputs)
    for (noun, names, counts), refused in zip(sides, UNSUPPORTED_VALUES.get(key, ()), strict=False):
        for name, formal in zip(names[counts[-1] - len(refused) :], refused, strict=False):
            if name:
                return f"has the {noun} {quoted(formal)}, which is not supported"
    return None


def _attribute_fault(node: Node, schema: Schema) -> str | None:
    for name in sorted(schema.required - node.attributes.keys()):
        return f"lacks its required attribute {quoted(name)}"
    for name, attribute in node.attributes.items():
        if attribute.reference:
            return f"refers to a function's attribute {quoted(attribute.reference)} outside any function"
        if name not in schema.kinds:
            # Names with two leading underscores are reserved for tools' own notes.
            if not name.startswith("__"):
                return f"has the attribute {quoted(name)}, which the operator lacks at opset {node.version}"
        elif attribute.kind != schema.kinds[name] and not _is_widening(attribute, schema.kinds[name]):
            expected, found = (_kind_name(kind) for kind in (schema.kinds[name], attribute.kind))
            return f"needs its attribute {quoted(name)} to be of type {expected}, not {found}"
    return None


def _value_fault(node: Node, schema: Schema) -> str | None:
    """What is wrong whatever the inputs, even those for which the attribute would be ignored."""
    for name, attribute in node.attributes.items():
        if name.endswith(("axis", "axes")) and name in schema.kinds and name != "noop_with_empty_axes":
            axes = attribute.plain if attribute.kind == AttributeProto.INTS else (attribute.plain,)
            for axis in (axis for axis in axes if abs(axis) > _MOST_AXES):
                return f"has the axis {axis} in {quoted(name)}, which is out of range for any tensor"
    if node.is_op("Split") and (count := attribute_value(node, "num_outputs", len(node.outputs))) != len(node.outputs):
        return f"has {len(node.outputs)} outputs, and its num_outputs is {count}"
    return None


def _is_widening(attribute: Attribute, expected: int) -> bool:
    integers = attribute.kind in (AttributeProto.INT, AttributeProto.INTS)
    return integers and {attribute.kind, expected} in _INTERCHANGEABLE


def _kind_name(kind: int) -> str:
    return str(onnx.AttributeProto.AttributeType.Name(kind)).lower()


def _arity_fault(node: Node, schema: Schema) -> str | None:
    for noun, names, allowed in (("inputs", node.inputs, schema.inputs), ("outputs", node.outputs, schema.outputs)):
        if len(names) not in allowed:
            low, high = allowed[0], allowed[-1]
            takes = f"at least {low}" if high >= UNBOUNDED else low if low == high else f"{low} to {high}"
            return f"has {len(names)} {noun}, and the operator takes {takes}"
    if schema.standard and "" in node.inputs:
        for name, formal in zip(node.inputs, schema.standard.inputs, strict=False):
            if not name and formal.option == defs.OpSchema.FormalParameterOption.Single:
                return f"omits its required input {quoted(formal.name)}"
    return None
