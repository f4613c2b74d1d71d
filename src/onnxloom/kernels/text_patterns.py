"""Operators that take regular expressions, which models write in RE2's syntax."""

import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import Any

from onnxloom.errors import quoted
from onnxloom.graph.model import MICROSOFT
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.kernels.text import padded, texts_of
from onnxloom.values import Tensor

_START_MARK, _END_MARK = "\x02", "\x03"
_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_RUN_OF_ONE_CLASS = re.compile(r"(\(\?u\))?(\[[^][]+(?<!\\)\]|\\[wd])\+")
_PIECE = re.compile(
    r"\[:(?P<posix>\^?\w+):\]|\\(?P<p>[pP])(?:\{(?P<category>\w+)\}|(?P<letter>\w))|\\x\{(?P<code>[0-9A-Fa-f]+)\}"
    r"|\\Q(?P<literal>.*?)(?:\\E|\Z)|\\.|.",
    re.DOTALL,
)


@kernel_factory("RegexFullMatch")
def regex_full_match(*, pattern: str = "") -> Kernel:
    # Arrow holds RE2 itself, so the syntax is exact and matching takes linear time.
    import pyarrow as pa
    from pyarrow import compute

    def matches(texts: list[str], expression: str) -> Tensor:
        found = compute.match_substring_regex(pa.array(texts, pa.large_string()), expression)
        return found.to_numpy(zero_copy_only=False)

    try:
        matches([""], pattern)
    except pa.ArrowInvalid as error:
        raise ValueError(f"its pattern {quoted(pattern)} is not valid RE2. {error}") from None
    return lambda x: matches(texts_of(x), rf"\A(?:{pattern})\z").reshape(x.shape)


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
    tokens_of = _finder(_compile(tokenexp)) if tokenexp else _splitter(separators)

    def tokenize(texts: list[str]) -> list[list[str]]:
        rows = list(map(tokens_of, texts))
        if mincharnum > 1 or not all(map(all, rows)):
            rows = [[token for token in row if len(token) >= mincharnum] for row in rows]
        return [[_START_MARK, *row, _END_MARK] for row in rows] if mark and any(rows) else rows

    return tokenize


def _finder(pattern: re.Pattern[str]) -> Callable[[str], list[str]]:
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
    patterns = [_compile(separator) for separator in separators]

    def split(text: str) -> list[str]:
        tokens = [text]
        for pattern in patterns:
            tokens = [piece for token in tokens for piece in pattern.split(token)[:: pattern.groups + 1]]
        return tokens

    return split


def _compile(pattern: str) -> re.Pattern[str]:
    """An RE2 pattern for Python's engine. Its classes such as \\w are ASCII, unless it starts with Python's (?u)."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return re.compile(_translate(pattern), 0 if pattern.startswith("(?u)") else re.ASCII)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"its pattern {quoted(pattern)} is not supported: {error}") from None


def _translate(pattern: str) -> str:
    pieces: list[str] = []
    set_start = None
    for match in _PIECE.finditer(pattern):
        piece, in_set = match[0], set_start is not None
        if match["posix"] and in_set:
            if match["posix"] not in _POSIX_CLASSES:
                raise ValueError(f"unknown class {piece}")
            piece = _POSIX_CLASSES[match["posix"]]
        elif match["p"]:
            ranges = _category_ranges(match["category"] or match["letter"], inside=match["p"] == "p")
            piece = ranges if in_set else f"[{ranges}]"
        elif match["code"] or match["literal"] is not None:
            piece = re.escape(chr(int(match["code"], 16)) if match["code"] else match["literal"])
        elif piece == r"\z":
            piece = r"\Z"
        elif piece == "[" and not in_set:
            set_start = len(pieces) + 1
        # A bracket that comes first in a set is a member of it.
        elif piece == "]" and in_set and pieces[set_start:] not in ([], ["^"]):
            set_start = None
        pieces.append(piece)
    return "".join(pieces)


@cache
def _category_ranges(category: str, inside: bool) -> str:
    """The characters inside or outside a Unicode general category, as they are written in a set."""
    runs = groupby(range(sys.maxunicode + 1), lambda code: unicodedata.category(chr(code)).startswith(category))
    ranges = [(member, list(codes)) for member, codes in runs]
    if len(ranges) == 1:
        raise ValueError(f"{category} is not a general category of Unicode")
    return "".join(rf"\U{codes[0]:08x}-\U{codes[-1]:08x}" for member, codes in ranges if member == inside)
