"""Gets any values of a model from one of the engines that `compare` knows."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from tempfile import TemporaryDirectory

from onnxloom.errors import OnnxLoomError, RunError, printable
from onnxloom.executable.feeds import checked_feed
from onnxloom.graph.builder import make_attribute
from onnxloom.graph.model import Graph, Model, ValueInfo
from onnxloom.graph.save import save_model
from onnxloom.replace import real_session_class
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import Value

ENGINES = ("compiled", "numpy", "onnxruntime")
_FATAL_ONLY = 4


def run_on(
    engine: str, model: Model, names: Sequence[str], feeds: Mapping[str, Value], matmul_precision: str = "highest"
) -> list[Value]:
    if engine != "onnxruntime":
        return InferenceSession(model, engine=engine, matmul_precision=matmul_precision).run(names, feeds)
    if (real_session := real_session_class()) is None:
        raise OnnxLoomError(
            "Comparing with onnxruntime needs it installed: pip install 'onnxloom[compare]'. "
            "Or compare the engines 'compiled' and 'numpy'."
        )
    import onnxruntime

    graph = model.graph
    inputs = {info.name: info for info in graph.inputs}
    checked = {name: checked_feed(inputs[name], value) if name in inputs else value for name, value in feeds.items()}
    # It returns only what the graph declares as an output, and infers a type that is left out.
    added = tuple(ValueInfo(name) for name in dict.fromkeys(names) if name not in graph.output_names)
    graph = replace(graph, outputs=graph.outputs + added)
    model = replace(model, graph=_with_locales(graph) if sys.platform == "linux" else graph)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Only a file can hold a model past protobuf's limit.
    with TemporaryDirectory() as folder:
        save_model(model, path := f"{folder}/model.onnx")
        try:
            return real_session(path, options, ["CPUExecutionProvider"]).run(list(names), checked)
        except Exception as error:  # Its exceptions share no base class.
            cause = printable(" ".join(str(error).replace(f" from {path}", "").split())[:400])
            raise RunError(f"onnxruntime cannot run the model: {cause}") from None


def _with_locales(graph: Graph) -> Graph:
    """onnxruntime's default is en_US.UTF-8, which most containers lack. C.UTF-8 changes case in the same way."""
    locale = {"locale": make_attribute("C.UTF-8")}
    nodes = (
        replace(n, attributes={**locale, **n.attributes}) if n.is_op("StringNormalizer") else n for n in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))
