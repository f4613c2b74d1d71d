"""onnxloom as an `onnx.backend.base.Backend`. Keyword arguments go to `InferenceSession`."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

from onnxloom.errors import FeedError, OnnxLoomError, listed, quoted
from onnxloom.graph.load import ModelSource
from onnxloom.opset.schemas import newest_opsets
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import Value

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's test runner hands a case's tolerances to the backend with its other options.
_RUNNER_OPTIONS = ("rtol", "atol")


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._input_names = [argument.name for argument in session.get_inputs()]
        self._outputs = base.namedtupledict("Outputs", session._output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Value, ...]:
        """`inputs` is a dict, a list in the model's order, or one array. Outputs are read by position or name."""
        return self._outputs(*self.session.run(None, _feeds(self._input_names, inputs)))


def _feeds(names: Sequence[str], inputs: Any) -> Mapping[str, Value]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise FeedError(f"The model takes {len(names)} inputs ({listed(names)}), and was given {len(values)}.")
    return dict(zip(names, values, strict=True))


class Backend(base.Backend):
    """The functions of this module, as the class that some tools expect."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model loads."""
        try:
            cls.prepare(model, device, **{"engine": "numpy", **kwargs})
        except OnnxLoomError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise OnnxLoomError(f"The backend runs on 'CPU', not on {quoted(device)}.")
        options = {name: value for name, value in kwargs.items() if name not in _RUNNER_OPTIONS}
        return BackendRep(InferenceSession(model, **options))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Value, ...]:
        """Runs one node, at the newest opset of its domain unless `opset_version` is given."""
        opsets = newest_opsets()
        opsets = {"": opsets[""], node.domain: kwargs.pop("opset_version", opsets.get(node.domain, 1))}
        feeds = _feeds([name for name in node.input if name], inputs)
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [onnx.ValueInfoProto(name=name) for name in feeds],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        return cls.run_model(onnx.helper.make_model(graph, opset_imports=imports), feeds, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
