"""A Tokenizer, a Flatten and a look-up in one step, with no array of strings between them."""

import math
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from onnxloom.graph.model import PRIVATE
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.kernels.text import padded_rows, texts_of
from onnxloom.kernels.text_patterns import make_tokenize
from onnxloom.limits import check_tensor_size
from onnxloom.opset.ml_attributes import INT64
from onnxloom.values import Tensor

_UNKNOWN = -1
_WIDTH_STEP = 32


@kernel_factory("TokenNumbers", domain=PRIVATE)
def token_numbers(*, words: Sequence[str], pad_value: str, **options: Any) -> Kernel:
    """Each token's place in `words`. Rows end in unknown tokens, so that few widths need a layout of native code."""
    tokenize, number_of = make_tokenize(**options), {word: number for number, word in enumerate(words)}.get

    def run(x: Tensor) -> Tensor:
        if not x.ndim:
            raise ValueError("it takes rows of strings")
        rows = tokenize(texts_of(x))
        numbers = map(number_of, chain.from_iterable(rows), repeat(_UNKNOWN))
        if len(rows) == 1:
            return np.fromiter(chain(numbers, repeat(_UNKNOWN)), INT64, _rounded(len(rows[0])))[None]
        tokens, _ = padded_rows(rows, numbers, number_of(pad_value, _UNKNOWN), INT64)
        width = math.prod(x.shape[1:]) * tokens.shape[1]
        result = np.full(check_tensor_size((len(x), _rounded(width)), INT64), _UNKNOWN)
        result[:, :width] = tokens.reshape(len(x), width)
        return result

    return run


def _rounded(width: int) -> int:
    return width + _WIDTH_STEP - width % _WIDTH_STEP
