"""Strings as int64 codes, so that native code can move, compare and look them up.

A string's code is its place among the graph's words, and -1 if the graph never names it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import INT64
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, validating
from onnxloom.compiler.program import Kind
from onnxloom.compiler.scope import Known, LoweringScope, is_untyped
from onnxloom.graph.builder import make_node
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.encoders import decode_lookup
from onnxloom.opset.traits import Trait, data_inputs, has_trait
from onnxloom.values import STRING, Tensor

_ENCODERS = ("LabelEncoder", "CategoryMapper")
Lower = Callable[[Node], None]


def is_about_text(scope: LoweringScope, node: Node) -> bool:
    if node.is_op(*_ENCODERS, domain=ML):
        return True
    is_copy = node.is_op("Cast") and "to" in node.attributes and node.attributes["to"].value == code_of(STRING)
    moves = not node.domain and has_trait(node, Trait.MOVES)
    return (is_copy or moves or node.is_op("Equal")) and any(is_text(scope, name) for name in node.inputs)


def lower_text(scope: LoweringScope, lower: Lower, node: Node) -> None:
    """`lower` gets the same node on codes."""
    if node.is_op("Cast"):
        scope.known[node.outputs[0]] = scope.known[node.inputs[0]]
        return
    expect(not any(is_untyped(scope[name]) for name in node.reads), "only a run shows the rank of an input of it")
    texts = [name for name in node.inputs if is_text(scope, name)]
    inputs = tuple(_codes_of(scope, name) if name in texts else name for name in node.inputs)
    closed = [scope.known[name].closed for name in texts]
    if node.domain == ML:
        coded, gives_text = _numeric_encoder(scope, node, inputs[0], from_text=bool(texts))
    else:
        # Two strings that the graph never names have the same code.
        expect(any(closed) or not node.is_op("Equal"), "it compares two texts from the feeds")
        data = data_inputs(node)
        expect(len(texts) == len(data) and set(texts) == set(data), "its inputs differ in type")
        coded, gives_text = replace(node, inputs=inputs), not node.is_op("Equal")
    if not gives_text:
        lower(coded)
        return
    lower(coded := replace(coded, outputs=tuple(name and scope.names.fresh("codes") for name in node.outputs)))
    is_closed = node.domain == ML or all(closed)
    for name, codes in zip(node.outputs, coded.outputs, strict=True):
        if name:
            recipe = partial(_decoded, scope, codes) if is_closed else partial(_moved, scope, node, name)
            recipe = partial(_as_part_of, scope, scope.builder.node, recipe)
            scope.known[name] = Known(scope[codes].astype(STRING), recipe=recipe, codes=codes, closed=is_closed)


def closed_codes(scope: LoweringScope, name: str) -> Operand:
    """Text on its way out of a branch or a loop."""
    known = scope.known[name]
    expect(known.closed or known.result.array is not None, "it hands on text from the feeds, which only Python holds")
    return replace(scope.operand(_codes_of(scope, name)), is_text=True)


def text_of(scope: LoweringScope, codes: Operand) -> Known:
    expect(codes.true_rank is None, "the rank of its text depends on data")
    scope.known[name := scope.names.fresh("codes")] = Known.of(replace(codes, is_text=False))
    recipe = partial(_as_part_of, scope, scope.builder.node, partial(_decoded, scope, name))
    return Known(scope[name].astype(STRING), recipe=recipe, codes=name, closed=True)


def is_text(scope: LoweringScope, name: str) -> bool:
    return bool(name) and scope[name].dtype is not None and scope[name].dtype == STRING


def _coded(scope: LoweringScope, strings: Tensor) -> Tensor:
    words = scope.program.words
    return np.array([words.setdefault(word, len(words)) for word in strings.flat], INT64).reshape(strings.shape)


def _codes_of(scope: LoweringScope, name: str) -> str:
    known = scope.known[name]
    if known.codes is None:
        if known.result.array is None:
            scope.add_array(codes := scope.private_step(Kind.CODES, name), known.result.astype(INT64))
        else:
            scope.add_constants({(codes := scope.names.fresh("codes")): _coded(scope, known.result.array)})
        scope.changing(known).codes, known.closed = codes, known.result.array is not None
    assert known.codes is not None
    return known.codes


def _numeric_encoder(scope: LoweringScope, node: Node, x: str, *, from_text: bool) -> tuple[Node, bool]:
    with validating():
        keys, values = decode_lookup(node, from_text=from_text)
    expect((keys.dtype == STRING) == from_text, "its keys are of another type than its input")
    gives_text = values.dtype == STRING
    keys, values = (_coded(scope, table) if table.dtype == STRING else table for table in (keys, values))
    tables = {"keys_tensor": keys, "values_tensor": values[:-1], "default_tensor": values[-1:]}
    return make_node("LabelEncoder", [x], node.outputs, 4, ML, node.name, **tables), gives_text


def _as_part_of(scope: LoweringScope, origin: Node, recipe: Callable[[], str]) -> str:
    asking, scope.builder.node = scope.builder.node, origin
    name = recipe()
    scope.builder.node = asking
    return name


def _decoded(scope: LoweringScope, codes: str) -> str:
    return scope.private_step(Kind.LABELS, codes)


def _moved(scope: LoweringScope, node: Node, wanted: str) -> str:
    scope.call_on_host(Kind.DERIVED, node, node.inputs, "it hands on text from the feeds, which only Python holds")
    for name in filter(None, node.outputs):
        scope.changing(scope.known[name]).name = name
    return wanted
