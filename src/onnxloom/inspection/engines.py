"""Gets any values of a model from one of the engines that `compare` knows."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from onnxloom.errors import OnnxLoomError, RunError, printable
from onnxloom.executable.feeds import checked_feed
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.graph.save import to_proto
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import Value

ENGINES = ("compiled", "numpy", "onnxruntime")
_FATAL_ONLY = 4


def run_on(engine: str, model: Model, names: Sequence[str], feeds: Mapping[str, Value]) -> list[Value]:
    if engine != "onnxruntime":
        return InferenceSession(model, engine=engine).run(names, feeds)
    try:
        import onnxruntime
    except ImportError:
        raise OnnxLoomError(
            "Comparing with onnxruntime needs it installed: pip install 'onnxloom[compare]'. "
            "Or compare the engines 'compiled' and 'numpy'."
        ) from None
    graph = model.graph
    inputs = {info.name: info for info in graph.inputs}
    checked = {name: checked_feed(inputs[name], value) if name in inputs else value for name, value in feeds.items()}
    # It returns only what the graph declares as an output, and infers a type that is left out.
    added = tuple(ValueInfo(name) for name in dict.fromkeys(names) if name not in graph.output_names)
    proto = to_proto(replace(model, graph=replace(graph, outputs=graph.outputs + added)))
    if sys.platform == "linux":
        _name_a_locale(proto.graph)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        return session.run(list(names), checked)
    except Exception as error:  # Its exceptions share no base class.
        raise RunError(f"onnxruntime cannot run the model: {printable(' '.join(str(error).split())[:400])}") from None


def _name_a_locale(graph: onnx.GraphProto) -> None:
    """onnxruntime's default is en_US.UTF-8, which most containers lack. C.UTF-8 changes case in the same way."""
    for node in graph.node:
        if node.op_type == "StringNormalizer" and all(attribute.name != "locale" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
