"""onnxruntime's fused operators, each restated as the standard ones that it stands for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxloom.gradients.normalization import layer_normalization, rms_normalization
from onnxloom.gradients.registry import Gradients, Step, expansion, rules
from onnxloom.gradients.values import Var, identity_matrix, zeros_like
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import MICROSOFT


@expansion("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(x: Var, bias: Var | None = None) -> Var:
    return (x + (bias or 0)).op("Gelu")


@expansion("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Var, bias: Var | None = None) -> Var:
    return (x + (bias or 0)).op("Gelu", approximate="tanh")


@expansion("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Var, *, alpha: float) -> Var:
    return x * (x * alpha).op("Sigmoid")


@expansion("FusedGemm", domain=MICROSOFT)
def fused_gemm(a: Var, b: Var, c: Var | None = None, *, activation: str | None, **attributes: Any) -> Var:
    own = {name.removeprefix("activation_"): attributes.pop(name) for name in list(attributes) if "_" in name}
    y = a.op("Gemm", b, c, **attributes)
    return y.op(activation, **own) if activation else y


@expansion("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Var,
    w: Var,
    bias: Var | None = None,
    addend: Var | None = None,
    *,
    activation: str | None,
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Var:
    y = x.op("Conv", w, bias, **geometry) + (addend or 0)
    if activation == "Clip":
        return y.op("Clip", *activation_params)
    return y.op(activation, **dict(zip(("alpha", "beta"), activation_params, strict=False))) if activation else y


@expansion("FusedMatMul", domain=MICROSOFT)
def fused_matmul(a: Var, b: Var, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int) -> Var:
    def arranged(x: Var, flip: int, batch_second: int) -> Var:
        if batch_second:
            x = x.transpose(*range(1, x.rank - 1), 0, x.rank - 1)
        return x.swap() if flip and x.rank > 1 else x

    return arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB) * alpha


@expansion("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Var, skip: Var, scale: Var, offset: Var | None = None, bias: Var | None = None, *, epsilon: float
) -> Gradients:
    summed = x + skip + (bias or 0)
    return *layer_normalization(summed, scale, offset, axis=-1, epsilon=epsilon, stash_type=code_of("float32")), summed


@expansion("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(x: Var, skip: Var, scale: Var, bias: Var | None = None, *, epsilon: float) -> Gradients:
    summed = x + skip + (bias or 0)
    y, inverse = rms_normalization(summed, scale, axis=-1, epsilon=epsilon)
    return y, zeros_like(inverse), inverse, summed


@expansion("CDist", domain=MICROSOFT)
def cdist(a: Var, b: Var, *, metric: str) -> Var:
    if metric not in ("euclidean", "sqeuclidean"):
        raise ValueError(f"the metric {metric!r} has no gradient")
    return (a.unsqueeze(1) - b).reduce("ReduceL2" if metric == "euclidean" else "ReduceSumSquare", [2])


@rules("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(step: Step) -> Gradients:
    """The packed weights stay fixed. Multiplying them by an identity matrix unpacks them."""
    node, tape, a = step.node, step.tape, step.inputs[0]
    weights = tape.names.fresh("unpacked")
    units = identity_matrix(a.size(-1), a)
    tape.add(replace(node, inputs=(units.name, *node.inputs[1:5]), outputs=(weights,), name=""))
    return (step.seed() @ tape.var(weights).transpose(1, 0),)
