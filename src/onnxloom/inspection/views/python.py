"""A model as a Python script that calls the kernels, one line for each node."""

import base64
import builtins
import keyword
import math
import re
import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxloom.errors import printable
from onnxloom.graph.builder import Names, frozen
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import MICROSOFT, ML, Attribute, Graph, Model, Node, SparseTensor, ValueInfo
from onnxloom.graph.save import write_graph
from onnxloom.inspection.script import FORMAT
from onnxloom.inspection.views.view import stored_type, type_text
from onnxloom.opset.prepare import prepare_model
from onnxloom.opset.schemas import attribute_value
from onnxloom.passes.annotate import with_types
from onnxloom.runtime.planner import Planner
from onnxloom.values import STRING, Tensor, TensorType

_MOST_INLINE_ITEMS = 12
_LINE_WIDTH = 120
_LONGEST_IDENTIFIER = 40
_OPSET_NAMES = {"": "op", ML: "ml", MICROSOFT: "ms"}
_RESERVED = (*keyword.kwlist, *dir(builtins), "np", "Opset", "Stored", "stored", "feeds", "run")
_HEADER = '''"""An ONNX model as calls of onnxloom's kernels. Call run(feeds), or: python this_script.py DATA"""

import numpy as np

from onnxloom.inspection.script import Opset, Stored
'''
_Scope = ChainMap[str, str]


def to_python(model: ModelSource | Model) -> str:
    """A self-contained script whose `run(feeds)` gives the model's outputs, to read, edit and step through."""
    graph = prepare_model(model).graph
    Planner({}).check_supported(graph)
    writer = _Writer(with_types(graph))
    body = list(writer.main_lines())
    opsets = [f"{name} = Opset({domain!r}, {version})" for (domain, version), name in writer.opsets.items()]
    outputs = tuple(map(ValueInfo, graph.output_names))
    data = write_graph(Graph((), graph.inputs, outputs, writer.stored), onnx.GraphProto()).SerializeToString()
    return "\n".join(
        [
            _HEADER,
            *opsets,
            "\n\ndef run(feeds):",
            *_indented(body),
            "\n\n# The model's inputs and large constants, as a compressed GraphProto in base64.",
            f'stored = Stored({FORMAT}, """\n{base64.encodebytes(zlib.compress(data, level=1)).decode()}""")',
            '\nif __name__ == "__main__":\n    stored.main(run)\n',
        ]
    )


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _comment(*parts: str) -> str:
    text = printable("  ".join(filter(None, parts)))
    return f"  # {text}" if text else ""


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "np.nan" if math.isnan(value) else "np.inf" if value > 0 else "-np.inf"
    return ascii(value)


def _shortest(array: Tensor) -> Any:
    """The elements as Python values, a float32 with just the digits that it needs."""
    return (array.astype(str).astype(np.float64) if array.dtype == np.float32 else array).tolist()


def _dtype_code(dtype: np.dtype[Any]) -> str:
    if dtype.type.__module__ != "numpy":
        return repr(dtype.name)
    return "object" if dtype == STRING else f"np.{dtype.name}"


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._identifiers, self._keys = Names(), Names(replace(graph, nodes=(), initializers={}))
        for name in _RESERVED:
            self._identifiers.fresh(name)
        self.stored = {name: graph.initializers[name] for name in graph.input_names if name in graph.initializers}
        used = dict.fromkeys((node.domain, node.version) for inner in graph.walk() for node in inner.nodes)
        self.opsets = {key: self._identifier(_OPSET_NAMES.get(key[0], key[0])) for key in used}

    def main_lines(self) -> Iterator[str]:
        graph, scope = self._graph, _Scope()
        targets = [self._define(scope, name) for name in graph.input_names]
        types = [type_text(graph, name) for name in graph.input_names]
        if len(targets) > 1:
            yield "("
            yield from _indented(f"{target},{_comment(text)}" for target, text in zip(targets, types, strict=True))
            yield ") = stored.inputs(feeds)"
        elif targets:
            yield f"[{targets[0]}] = stored.inputs(feeds){_comment(*types)}"
        yield from self._graph_lines(graph, scope)

    def _identifier(self, name: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name)[-_LONGEST_IDENTIFIER:].strip("_")
        return self._identifiers.fresh(stem if stem[:1].isalpha() else f"v{stem}")

    def _define(self, scope: _Scope, name: str) -> str:
        if name:
            scope[name] = self._identifier(name)
        return scope[name] if name else "_"

    def _graph_lines(self, graph: Graph, scope: _Scope) -> Iterator[str]:
        # A constant stands just before its first use; one that a nested function reads, before that function.
        unwritten = set(graph.initializers).difference(graph.input_names)

        def constants(names: Iterable[str]) -> Iterator[str]:
            for name in names:
                if name in unwritten:
                    unwritten.remove(name)
                    code = self._tensor(tensor := graph.initializers[name], name)
                    yield f"{self._define(scope, name)} = {code}{_comment(str(stored_type(tensor)))}"

        for node in graph.nodes:
            yield from constants(node.reads)
            yield from self._node_lines(graph, node, scope)
        yield from constants(graph.output_names)
        yield f"return [{', '.join(scope.get(name, 'None') for name in graph.output_names)}]"

    def _node_lines(self, graph: Graph, node: Node, scope: _Scope) -> Iterator[str]:
        arguments = [scope[name] if name else "None" for name in node.inputs]
        for name, attribute in node.attributes.items():
            if attribute.kind == onnx.AttributeProto.GRAPH:
                function = self._identifier(name)
                yield from self._function_lines(function, node, attribute.value, scope.new_child())
                arguments.append(f"{name}={function}")
            # Every other name is one of the schema's, and so an identifier.
            elif not name.startswith("__") and attribute.kind != onnx.AttributeProto.TYPE_PROTO:
                arguments.append(f"{name}={self._attribute(attribute, name)}")
        arguments += [f"outputs={len(node.outputs)}"] * (len(node.outputs) != 1)
        arguments += ["double_outputs=True"] * node.double_outputs
        comment = _comment(", ".join(type_text(graph, name) for name in node.outputs if name), node.name)
        targets = ", ".join(self._define(scope, name) for name in node.outputs) or "_"
        head = f"{targets} = {self.opsets[node.domain, node.version]}.{node.op_type}("
        if len(line := f"{head}{', '.join(arguments)})") <= _LINE_WIDTH:
            yield line + comment
        else:
            yield from (head + comment, *_indented(f"{argument}," for argument in arguments), ")")

    def _function_lines(self, function: str, holder: Node, body: Graph, scope: _Scope) -> Iterator[str]:
        yield f"def {function}({', '.join(self._define(scope, name) for name in body.input_names)}):"
        yield from _indented(self._graph_lines(body, scope))
        if stacked := _stacked_outputs(holder, body):
            empty = ", ".join(map(_empty_stack, stacked))
            yield f"{function}.empty_stacks = [{empty}]  # the results of no iterations"

    def _attribute(self, attribute: Attribute, name: str) -> str:
        value = attribute.value
        if attribute.kind in (onnx.AttributeProto.TENSOR, onnx.AttributeProto.SPARSE_TENSOR):
            return self._tensor(value, name)
        if not isinstance(value, tuple | np.ndarray):
            return _literal(_shortest(np.array(value, np.float32)) if isinstance(value, float) else value)
        array = frozen(value, STRING if isinstance(value, tuple) else None)
        return _literal(_shortest(array)) if 0 < array.size <= _MOST_INLINE_ITEMS else self._store(array, name)

    def _tensor(self, tensor: Tensor | SparseTensor, name: str) -> str:
        if isinstance(tensor, SparseTensor) or not 0 < tensor.size <= _MOST_INLINE_ITEMS:
            return self._store(tensor, name)
        if tensor.dtype.kind == "c" or tensor.dtype.type.__module__ != "numpy":
            return self._store(tensor, name)
        return f"np.array({_literal(_shortest(tensor))}, {_dtype_code(tensor.dtype)})"

    def _store(self, tensor: Tensor | SparseTensor, name: str) -> str:
        self.stored[key := self._keys.fresh(name)] = tensor
        return f"stored[{key!a}]"


def _stacked_outputs(holder: Node, body: Graph) -> tuple[ValueInfo, ...]:
    if holder.is_op("Loop"):
        return body.outputs[len(body.inputs) - 1 :]
    if holder.is_op("Scan"):
        return body.outputs[len(body.inputs) - attribute_value(holder, "num_scan_inputs") :]
    return ()


def _empty_stack(info: ValueInfo) -> str:
    declared = info.type if isinstance(info.type, TensorType) else TensorType(None)
    shape = (0, *(size if isinstance(size, int) and size > 0 else 0 for size in declared.shape or ()))
    return f"np.empty({shape}, {_dtype_code(declared.dtype or np.dtype(np.float32))})"
