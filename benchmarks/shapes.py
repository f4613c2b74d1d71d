"""How long shape inference takes: on two real models, and on ever longer graphs."""

import timeit

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

import onnxloom

MODELS = {
    "MiniLM": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper voice": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
BLOCK_COUNTS = (200, 2_000, 20_000)


def chain(blocks: int) -> onnx.ModelProto:
    """Blocks of five nodes, each of which reads a shape, reshapes by it, and imposes a constraint."""
    nodes = []
    for index in range(blocks):
        x, y = f"x{index}", f"x{index + 1}"
        nodes += [
            helper.make_node("Shape", [x], [f"shape{index}"], end=1),
            helper.make_node("Concat", [f"shape{index}", "rest"], [f"target{index}"], axis=0),
            helper.make_node("Reshape", [x, f"target{index}"], [f"flat{index}"]),
            helper.make_node("MatMul", [f"flat{index}", "weights"], [f"product{index}"]),
            helper.make_node("Add", [f"product{index}", "other"], [y]),
        ]
    shapes = {"x0": ["N", "K"], "other": ["M", 8]}
    graph = helper.make_graph(
        nodes,
        "chain",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()],
        [helper.make_empty_tensor_value_info(f"x{blocks}")],
        [numpy_helper.from_array(np.array([-1]), "rest"), numpy_helper.from_array(np.eye(8, dtype="f4"), "weights")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def report(label: str, model: onnx.ModelProto) -> None:
    """The best of three calls on a ModelProto, so reading it into a graph counts and reading the file does not."""
    seconds = min(timeit.repeat(lambda: onnxloom.infer_shapes(model), number=1, repeat=3))
    nodes = len(model.graph.node)
    print(f"{label:<12} {nodes:>8,} nodes {seconds:>8.3f} s {seconds / nodes * 1e6:>6.0f} µs a node")


def main() -> None:
    for label, location in MODELS.items():
        report(label, onnx.load(hf_hub_download(*location)))
    for blocks in BLOCK_COUNTS:
        report("chain", chain(blocks))


if __name__ == "__main__":
    main()
