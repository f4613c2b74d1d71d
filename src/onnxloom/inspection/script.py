"""What the scripts that `to_python` writes import. Scripts of every earlier format must keep running."""

import base64
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from onnxloom.errors import OnnxLoomError
from onnxloom.executable.feeds import checked_feed
from onnxloom.executable.plan import as_results
from onnxloom.graph.builder import make_attribute, make_node
from onnxloom.graph.load import Reader
from onnxloom.graph.model import Attribute, Node
from onnxloom.inspection.values import summarize
from onnxloom.opset.randomness import STREAM
from onnxloom.opset.schemas import schema_of
from onnxloom.runtime.planner import Planner
from onnxloom.values import Tensor, Value, ValueType

FORMAT = 1


class Opset:
    """`Opset("", 18).Gemm(a, b, transB=1)` calls the kernel. With `outputs=n` it gives a tuple of n values."""

    def __init__(self, domain: str, version: int) -> None:
        self._domain, self._version = domain, version
        self._planner, self._seeded_calls = Planner({}), dict[object, int]()

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return partial(self._call, op_type)

    def _call(
        self, op_type: str, /, *inputs: Value, outputs: int = 1, double_outputs: bool = False, **attributes: Any
    ) -> Any:
        bodies = {name: _Body(value) for name, value in attributes.items() if callable(value)}
        names = ["" if value is None else f"input{index}" for index, value in enumerate(inputs)]
        node = make_node(op_type, names, [f"output{index}" for index in range(outputs)], self._version, self._domain)
        node = _with_attributes(node, {name: value for name, value in attributes.items() if name not in bodies})
        if "seed" in attributes:
            # Each call in the script is one node, which goes on through its sequence as in a session.
            caller = sys._getframe(1)
            number = self._seeded_calls.setdefault((caller.f_code, caller.f_lasti), len(self._seeded_calls))
            node = replace(node, attributes={**node.attributes, STREAM: make_attribute(number)})
        kernel = self._planner.step(replace(node, double_outputs=double_outputs)).kernel
        with np.errstate(all="ignore"):
            results = as_results(kernel(*inputs, **bodies))  # Step into this call to reach the operator's code.
        return results[0] if outputs == 1 else results[:outputs]


def _with_attributes(node: Node, values: Mapping[str, Any]) -> Node:
    schema = schema_of(node)
    attributes = dict(make_node(node.op_type, (), (), node.version, **values).attributes)
    for name, kind in schema.kinds.items() if schema else ():
        # A long list comes from the stored data as an array.
        if isinstance(array := values.get(name), np.ndarray):
            attributes[name] = Attribute(kind, tuple(array) if kind == onnx.AttributeProto.STRINGS else array)
    return replace(node, attributes=attributes)


@dataclass(frozen=True)
class _Body:
    function: Callable[..., list[Value]]

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.function(*inputs)

    def empty_stacks(self, input_types: Sequence[ValueType | None], first: int) -> list[Tensor]:
        return list(getattr(self.function, "empty_stacks", ()))


class Stored:
    """The model's inputs and large constants, from the text at the end of the script."""

    def __init__(self, script_format: int, text: str) -> None:
        if script_format > FORMAT:
            raise OnnxLoomError("This script was written by a newer onnxloom. Upgrade onnxloom to run it.")
        self._graph = Reader({}).graph(onnx.GraphProto.FromString(zlib.decompress(base64.b64decode(text))))

    def __getitem__(self, name: str) -> Tensor:
        return self._graph.constant(name)

    def inputs(self, feeds: Mapping[str, Value]) -> list[Value]:
        """The value of each input, checked as a session would."""
        defaults = {name: self[name] for name in self._graph.input_names if name in self._graph.initializers}
        values = {**defaults, **feeds}
        return [checked_feed(info, values.get(info.name)) for info in self._graph.inputs]

    def main(self, run: Callable[[Mapping[str, Value]], list[Value]]) -> None:
        """Runs on the data file named on the command line, and prints a summary of each output."""
        from onnxloom.tables.read import read_feeds

        if len(sys.argv) != 2:
            sys.exit(f"usage: python {sys.argv[0]} DATA")
        needed = [info for info in self._graph.inputs if info.name not in self._graph.initializers]
        try:
            results = run(read_feeds(needed, sys.argv[1]))
        except OnnxLoomError as error:
            sys.exit(str(error))
        for name, value in zip(self._graph.output_names, results, strict=True):
            print(f"{name!r} {summarize(value)}")
