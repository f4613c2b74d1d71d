"""Operators that take regular expressions, which models write in RE2's syntax."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxloom.errors import quoted
from onnxloom.graph.model import MICROSOFT
from onnxloom.kernels.patterns import compiled, splitter, token_finder
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.kernels.text import padded, texts_of

_START_MARK, _END_MARK = "\x02", "\x03"


@kernel_factory("RegexFullMatch")
def regex_full_match(*, pattern: str = "") -> Kernel:
    matches = compiled(pattern).fullmatch
    return lambda x: np.array([matches(text.encode()) is not None for text in texts_of(x)], bool).reshape(x.shape)


@kernel_factory("Tokenizer", domain=MICROSOFT)
def tokenizer(*, pad_value: str, **options: Any) -> Kernel:
    tokenize = make_tokenize(**options)
    return lambda x: padded(tokenize(texts_of(x)), x.shape, pad_value)[0]


def make_tokenize(
    *, mark: int, mincharnum: int, separators: Sequence[str] = (), tokenexp: str = ""
) -> Callable[[list[str]], list[list[str]]]:
    """From the attributes of a Tokenizer, a function that gives the tokens of each text."""
    if bool(separators) == bool(tokenexp):
        raise ValueError("it needs exactly one of separators and tokenexp")
    if mincharnum < 1:
        raise ValueError(f"mincharnum is {mincharnum}, and must be positive")
    tokens_of: Callable[[str], list[str]]
    if tokenexp == "." or tuple(separators) == ("",):
        # Both stand for each character, a newline too.
        tokens_of = list
    elif tokenexp.startswith("(?u)"):
        tokens_of = _python_finder(tokenexp)
    else:
        tokens_of = token_finder(tokenexp, mincharnum) if tokenexp else splitter(separators)

    def tokenize(texts: list[str]) -> list[list[str]]:
        rows = list(map(tokens_of, texts))
        if mincharnum > 1 or not all(map(all, rows)):
            rows = [[token for token in row if len(token) >= mincharnum] for row in rows]
        return [[_START_MARK, *row, _END_MARK] for row in rows] if mark and any(rows) else rows

    return tokenize


def _python_finder(expression: str) -> Callable[[str], list[str]]:
    """RE2 has no flag (?u). skl2onnx copies it from a vectorizer's `token_pattern`, which Python's engine matches."""
    try:
        pattern = re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"its pattern {quoted(expression)} is not valid in Python: {error}") from None
    return (lambda text: [match[0] for match in pattern.finditer(text)]) if pattern.groups else pattern.findall
