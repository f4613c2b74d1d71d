"""Small models whose results are plain to see, and the `onnxloom` command."""

import csv
import io
import shutil
import subprocess
import sysconfig

import numpy as np
import onnx
from onnx import TensorProto, helper

from support.models import IR_VERSION, parse

COMMAND = [shutil.which("onnxloom", path=sysconfig.get_path("scripts"))]


def digits_model(batch="N"):
    """Takes three columns as a matrix, and gives 100 a + 10 b + c."""
    text = f"digits (float[{batch},3] X) => (float[{batch},1] y) {{ y = MatMul(X, W) }}"
    return parse(text, W=np.float32([[100], [10], [1]]))


def echo_model(**types):
    """Gives each input back as `out_<number>`. Types are the names of TensorProto's, with any row shape after them."""
    inputs, outputs, nodes = [], [], []
    for number, (name, kind) in enumerate(types.items()):
        element, *sizes = (kind, 1) if isinstance(kind, str) else kind
        for infos, label in ((inputs, name), (outputs, f"out_{number}")):
            infos.append(helper.make_tensor_value_info(label, getattr(TensorProto, element), ["N", *sizes]))
        nodes.append(helper.make_node("Identity", [name], [f"out_{number}"]))
    graph = helper.make_graph(nodes, "echo", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=IR_VERSION)


def saved(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def onnxloom_command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=120, **options
    )


def csv_rows(text):
    return list(csv.reader(io.StringIO(text, newline="")))
