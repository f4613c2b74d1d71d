"""Half-precision tensors are computed on in float32, and rounded once at the end."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from onnxloom.values import Tensor, is_float

F = TypeVar("F", bound=Callable[..., Any])


def is_narrow(x: Tensor) -> bool:
    return x.dtype.itemsize < 4 and is_float(x.dtype)


def widen(x: Tensor) -> Tensor:
    return x.astype(np.float32) if is_narrow(x) else x


def widened(function: F) -> F:
    """If the first input is a narrow float, runs a kernel in float32 and gives its float results that input's type."""

    @wraps(function)
    def run(x: Tensor, *rest: Tensor | None, **attributes: Any) -> Any:
        if not is_narrow(x):
            return function(x, *rest, **attributes)
        results = function(widen(x), *(None if value is None else widen(value) for value in rest), **attributes)
        if isinstance(results, tuple):
            return tuple(result.astype(x.dtype) if result.dtype.kind == "f" else result for result in results)
        return np.asarray(results).astype(x.dtype)

    return cast(F, run)
