"""Gated linear units."""

from onnxloom.kernels.activations import gelu, swish
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widened
from onnxloom.values import Tensor


def _gated(gate: Tensor, value: Tensor) -> Tensor:
    if gate.shape != value.shape:
        raise ValueError("the gate and the value must have the same shape")
    return gate * value


@kernel("GeGLU")
@widened
def geglu(gate: Tensor, value: Tensor, *, approximate: str) -> Tensor:
    return _gated(gelu(gate, approximate=approximate), value)


@kernel("SwiGLU")
@widened
def swiglu(gate: Tensor, value: Tensor, *, alpha: float) -> Tensor:
    return _gated(swish(gate, alpha=alpha), value)
