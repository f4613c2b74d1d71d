"""The recurrent networks among the workloads, each as a model and its feeds."""

import numpy as np
import onnx
from onnx import numpy_helper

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
