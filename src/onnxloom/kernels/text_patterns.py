"""Operators that take regular expressions, which models write in RE2's syntax."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from onnxloom.errors import quoted
from onnxloom.graph.model import MICROSOFT
from onnxloom.kernels.re2_syntax import LongestPattern, re2_search
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.kernels.text import padded, texts_of

_START_MARK, _END_MARK = "\x02", "\x03"
_RUN_OF_ONE_CLASS = re.compile(r"(\(\?u\))?(\[[^][]+(?<!\\)\]|\\[wd])\+")


@kernel_factory("RegexFullMatch")
def regex_full_match(*, pattern: str = "") -> Kernel:
    try:
        re2_search([""], pattern)
    except ValueError as error:
        raise ValueError(f"its pattern {quoted(pattern)} is not valid RE2. {error}") from None
    return lambda x: re2_search(texts_of(x), rf"\A(?:{pattern})\z").reshape(x.shape)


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
    tokens_of = _finder(tokenexp) if tokenexp else _splitter(separators)

    def tokenize(texts: list[str]) -> list[list[str]]:
        rows = list(map(tokens_of, texts))
        if mincharnum > 1 or not all(map(all, rows)):
            rows = [[token for token in row if len(token) >= mincharnum] for row in rows]
        return [[_START_MARK, *row, _END_MARK] for row in rows] if mark and any(rows) else rows

    return tokenize


def _finder(expression: str) -> Callable[[str], list[str]]:
    # A lone dot stands for each character, a newline too.
    if expression == ".":
        return list
    longest = LongestPattern(expression)
    if longest.branches:
        return lambda text: [text[start:end] for start, end in longest.spans(text)]
    pattern = longest.whole
    if pattern.groups:
        return lambda text: [match[0] for match in pattern.finditer(text)]
    if not _RUN_OF_ONE_CLASS.fullmatch(pattern.pattern):
        return pattern.findall
    members = {character for character in map(chr, range(128)) if pattern.fullmatch(character)}
    if any(map(str.isspace, members)):
        return pattern.findall
    # Blanking the other characters and splitting there takes half the time of a search.
    blanked = "".join(character if character in members else " " for character in map(chr, range(128)))
    return lambda text: text.translate(blanked).split() if text.isascii() else pattern.findall(text)


def _splitter(separators: Sequence[str]) -> Callable[[str], list[str]]:
    if tuple(separators) == ("",):
        return list
    patterns = [LongestPattern(separator) for separator in separators]

    def split(text: str) -> list[str]:
        tokens = [text]
        for pattern in patterns:
            tokens = [piece for token in tokens for piece in pattern.split(token)]
        return tokens

    return split
