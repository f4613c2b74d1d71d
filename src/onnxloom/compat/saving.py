"""Writes the file that `optimized_model_filepath` names. It is standard ONNX, for any runtime and processor."""

from pathlib import Path

import onnx

from onnxloom.errors import OnnxLoomError, quoted
from onnxloom.files import replacing
from onnxloom.graph.model import Model
from onnxloom.graph.save import save_model, to_proto
from onnxloom.passes.editing import optimized

_LEAST_EXTERNAL_BYTES = 1024


def save_optimized(model: Model, path: str, as_written: bool, data_name: str, least_bytes: str) -> None:
    """With a `data_name`, the initializers of `least_bytes` or more go to that file, beside the model."""
    model = model if as_written else optimized(model)
    if not data_name:
        save_model(model, path)
        return
    if least_bytes and not least_bytes.isdecimal():
        raise OnnxLoomError(f"The least size of an external initializer is a number, not {quoted(least_bytes)}.")
    proto, least = to_proto(model), max(int(least_bytes or _LEAST_EXTERNAL_BYTES), 1)
    with replacing(Path(path).parent / data_name) as temporary, temporary.open("wb") as file:
        for stored in proto.graph.initializer:
            if len(raw := stored.raw_data) >= least:
                for key, value in (("location", data_name), ("offset", file.tell()), ("length", file.write(raw))):
                    stored.external_data.add(key=key, value=str(value))
                stored.ClearField("raw_data")
                stored.data_location = onnx.TensorProto.EXTERNAL
    with replacing(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())
