"""The neural networks among the workloads, each as a model and its feeds."""

from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

Network = tuple[onnx.ModelProto, dict[str, np.ndarray]]
RANDOM = np.random.default_rng(0)


def normal(scale: float, *shape: int) -> np.ndarray:
    return RANDOM.normal(0, scale, shape).astype(np.float32)


def parsed(text: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def recurrence() -> Network:
    text = """recurrence (float[T, 8] X) => (float[16] last, float[T, 16] states) {
        last, states = Scan <num_scan_inputs = 1, body = step (float[16] h, float[8] x) => (float[16] a, float[16] b) {
            carried = MatMul(h, U)
            fresh = MatMul(x, W)
            total = Add(carried, fresh)
            a = Tanh(total)
            b = Identity(a)
        }> (start, X)
    }"""
    return parsed(text, U=normal(0.15, 16, 16), W=normal(0.15, 8, 16), start=normal(0.15, 16)), {
        "X": normal(1, 10_000, 8)
    }


def lstm() -> Network:
    text = """lstm (float[N, 100, 32] X) => (float[1, N, 128] last) {
        steps = Transpose <perm = [1, 0, 2]> (X)
        all, last = LSTM <hidden_size = 128> (steps, W, R, B)
    }"""
    model = parsed(text, W=normal(0.1, 1, 512, 32), R=normal(0.1, 1, 512, 128), B=normal(0.1, 1, 1024))
    return model, {"X": normal(1, 32, 100, 32)}


def minilm(name: str) -> Network:
    tokens = RANDOM.integers(1000, 20_000, (8, 128))
    feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")), feeds


def piper() -> Network:
    """With no noise, so that two runtimes can agree."""
    feeds = {
        "input": RANDOM.integers(1, 100, (1, 80)),
        "input_lengths": np.array([80]),
        "scales": np.float32([0, 1, 0]),
    }
    return onnx.load(
        hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    ), feeds


def resnet18() -> Network:
    """ResNet-18's layers with random weights, and batch normalisation folded in as exporters do."""
    model = parsed("resnet (float[N, 3, 224, 224] X) => (float[N, 1000] Y) {}")

    def add(op_type: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        output = f"v{len(model.graph.node)}"
        names = [x if isinstance(x, str) else f"{output}_{position}" for position, x in enumerate(inputs)]
        weights = (numpy_helper.from_array(x, n) for x, n in zip(inputs, names, strict=True) if not isinstance(x, str))
        model.graph.initializer.extend(weights)
        model.graph.node.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def conv(x: str, channels: int, filters: int, size: int, stride: int) -> str:
        weights = normal((channels * size * size) ** -0.5, filters, channels, size, size)
        return add("Conv", x, weights, normal(0.1, filters), strides=[stride] * 2, pads=[size // 2] * 4)

    x = add("MaxPool", add("Relu", conv("X", 3, 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    for channels, filters in pairwise(widths):
        y = conv(add("Relu", conv(x, channels, filters, 3, filters // channels)), filters, filters, 3, 1)
        x = add("Relu", add("Add", y, x if filters == channels else conv(x, channels, filters, 1, 2)))
    add("Gemm", add("Flatten", add("GlobalAveragePool", x)), normal(0.04, 1000, 512), normal(0.1, 1000), transB=1)
    model.graph.node[-1].output[0] = "Y"
    return model, {"X": normal(1, 8, 3, 224, 224)}
