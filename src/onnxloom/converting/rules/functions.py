"""Steps that are a function of the user's."""

from collections.abc import Sequence
from typing import Any

from onnxloom.converting.conversion import INVERSES, TRANSFORMERS, Conversion, rule
from onnxloom.converting.features import Column, Features
from onnxloom.converting.tracing.calls import traced


@rule(TRANSFORMERS, "FunctionTransformer")
def function_transformer(conversion: Conversion, step: Any, x: Features) -> Sequence[Column]:
    return x.columns if step.func is None else traced(step.func, step.kw_args or {}, x)


@rule(INVERSES, "FunctionTransformer")
def function_inverse(conversion: Conversion, step: Any, x: Features) -> Sequence[Column]:
    return x.columns if step.inverse_func is None else traced(step.inverse_func, step.inv_kw_args or {}, x)
