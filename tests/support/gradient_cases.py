"""Small models that exercise each gradient rule. Float inputs are the variables; other arrays are initializers."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

_RNG = np.random.default_rng(0)
ML, MS = "ai.onnx.ml", "com.microsoft"


@dataclass(frozen=True)
class Fixed:
    """An array that is stored in the model, with its own dtype."""

    array: np.ndarray


@dataclass(frozen=True)
class Fed:
    """An array that is fed, and is no variable."""

    array: np.ndarray


@dataclass(frozen=True)
class Case:
    """`text` holds nodes in ONNX's syntax, with T for the float type and CODE for its number."""

    name: str
    inputs: dict
    outputs: tuple
    opset: int = 21
    text: str = ""
    node: onnx.NodeProto | None = None
    order: int = 2
    # The operator is only differentiated where the model states the inputs' sizes.
    static: bool = False
    tolerance: float = 1e-6

    def build(self, dtype=np.float64, sizes="static"):
        """The model, its feeds and its variables. `sizes` is "static", or "symbolic" for a new symbol on each axis."""
        feeds, stored, wrt = {}, [], []
        for name, value in self.inputs.items():
            array = np.asarray(value.array if isinstance(value, Fixed | Fed) else value)
            array = array.astype(dtype) if array.dtype == np.float64 else array
            if isinstance(value, Fixed) or (array.dtype.kind != "f" and not isinstance(value, Fed)):
                stored.append(numpy_helper.from_array(array, name))
            else:
                feeds[name] = array
                wrt += [] if isinstance(value, Fed) else [name]
        symbolic = wrt if sizes == "symbolic" and not self.static else ()
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                [f"{name}_{axis}" for axis in range(array.ndim)] if name in symbolic else array.shape,
            )
            for name, array in feeds.items()
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, self.outputs))
        graph = helper.make_graph(self.nodes(dtype), self.name, inputs, outputs, stored)
        imports = [helper.make_opsetid(*pair) for pair in (("", self.opset), (ML, 3), (MS, 1), ("ai.onnx.preview", 1))]
        return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds, wrt

    def nodes(self, dtype=np.float64):
        if self.node:
            return [self.node]
        word, code = ("double", "11") if dtype == np.float64 else ("float", "1")
        text = self.text.replace("T[", f"{word}[").replace("T ", f"{word} ").replace("CODE", code)
        return onnx.parser.parse_graph(f"g () => () {{ {text} }}").node


def normal(*shape):
    return _RNG.normal(size=shape)


def between(low, high, *shape):
    return _RNG.uniform(low, high, shape)


def f32(*values):
    return Fixed(np.array(values, np.float32))


def i32(*values):
    return np.array(values, np.int32)


def _settings(arguments):
    return {key: arguments.pop(key) for key in ("opset", "order", "static", "tolerance") if key in arguments}


def _drawn(value):
    """A tuple stands for normal noise of that shape."""
    return normal(*value) if isinstance(value, tuple) else value


def op(op_type, *inputs, outputs=1, **attributes):
    """One node. An input of None is omitted."""
    settings, results = _settings(attributes), tuple(f"y{k}" for k in range(outputs))
    names = ["" if value is None else f"x{k}" for k, value in enumerate(inputs)]
    given = {name: _drawn(value) for name, value in zip(names, inputs, strict=True) if name}
    return Case(op_type, given, results, node=helper.make_node(op_type, names, results, **attributes), **settings)


def graph(name, text, outputs="y", **inputs):
    settings = _settings(inputs)
    return Case(name, {key: _drawn(v) for key, v in inputs.items()}, tuple(outputs.split()), text=text, **settings)
