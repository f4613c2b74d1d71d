"""The products and convolutions that onnxruntime's optimizer fuses with their neighbours."""

from collections.abc import Sequence
from typing import Any

from onnxloom.composites.activations import named_activation
from onnxloom.composites.registry import composite, widened
from onnxloom.composites.values import Var
from onnxloom.graph.model import MICROSOFT


@composite("FusedGemm", domain=MICROSOFT)
@widened
def fused_gemm(a: Var, b: Var, c: Var | None = None, *, activation: str | None, **attributes: Any) -> Var:
    supplies = {name.removeprefix("activation_"): iter([attributes.pop(name)]) for name in [*attributes] if "_" in name}
    y = a.op("Gemm", b, c, **attributes)
    return named_activation(activation, supplies)(y) if activation else y


@composite("FusedConv", domain=MICROSOFT)
@widened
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
    supplies = dict.fromkeys(("alpha", "beta"), iter(activation_params))
    return named_activation(activation, supplies)(y) if activation else y


@composite("FusedMatMul", domain=MICROSOFT)
@widened
def fused_matmul(a: Var, b: Var, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int) -> Var:
    def arranged(x: Var, flip: int, batch_second: int) -> Var:
        if batch_second and x.rank > 1:
            x = x.transpose(*range(1, x.rank - 1), 0, x.rank - 1)
        return x.swap() if flip and x.rank > 1 else x

    return arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB) * alpha
