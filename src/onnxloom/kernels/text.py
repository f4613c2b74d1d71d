"""Operators on strings. Case follows Unicode, whatever the system's locale."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np

from onnxloom.graph.model import Node
from onnxloom.kernels.registry import Kernel, kernel, kernel_factory
from onnxloom.limits import check_tensor_size
from onnxloom.opset.ml_attributes import read_choice
from onnxloom.values import STRING, DType, Tensor

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


def texts_of(x: Tensor) -> list[str]:
    if x.dtype != STRING:
        raise ValueError("it takes strings")
    return x.reshape(-1).tolist()


def padded(pieces: Sequence[Sequence[str]], shape: tuple[int, ...], pad: str) -> tuple[Tensor, Tensor]:
    """The pieces of each element of a tensor of `shape` along a new last axis, and how many each has."""
    result, counts = padded_rows(pieces, chain.from_iterable(pieces), pad, STRING)
    return result.reshape(*shape, result.shape[1]), counts.reshape(shape)


def padded_rows(
    pieces: Sequence[Sequence[str]], items: Iterable[object], pad: object, dtype: DType
) -> tuple[Tensor, Tensor]:
    """A matrix of `items`, which has one for each of the pieces, and the length of each row before its padding."""
    counts = np.fromiter(map(len, pieces), np.int64, len(pieces))
    width = int(counts.max(initial=0))
    result = np.empty(check_tensor_size((len(pieces), width), dtype), dtype)
    result.fill(pad)
    result[np.arange(width) < counts[:, None]] = np.fromiter(items, dtype)
    return result, counts


@kernel_factory("StringNormalizer")
def string_normalizer(*, node: Node, is_case_sensitive: int, stopwords: Sequence[str] = ()) -> Kernel:
    change_case = _CASES[read_choice(node, "case_change_action", _CASES)]
    fold = _CASES["NONE" if is_case_sensitive else "LOWER"]
    dropped = frozenset(map(fold, stopwords))

    def run(x: Tensor) -> Tensor:
        if x.ndim < 1 or x.shape[:-1] not in ((), (1,)):
            raise ValueError("it takes a vector of strings, or a matrix of one row")
        texts = texts_of(x)
        if dropped and texts:
            texts = [text for text in texts if fold(text) not in dropped] or [""]
        return np.fromiter(map(change_case, texts), STRING, len(texts)).reshape(*x.shape[:-1], len(texts))

    return run


@kernel("StringConcat")
def string_concat(x: Tensor, y: Tensor) -> Tensor:
    return np.asarray(x + y, STRING)


@kernel("StringSplit")
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, Tensor]:
    return padded([text.split(delimiter or None, maxsplit) for text in texts_of(x)], x.shape, "")
