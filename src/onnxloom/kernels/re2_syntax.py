"""RE2's patterns on Python's engine, which can tell where each match lies."""

import re
import sys
import unicodedata
import warnings
from collections import deque
from collections.abc import Iterator
from functools import cache
from itertools import groupby

from onnxloom.errors import quoted
from onnxloom.values import Tensor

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
_PIECE = re.compile(
    r"\[:(?P<posix>\^?\w+):\]|\\(?P<p>[pP])(?:\{(?P<outside>\^)?(?P<category>\w+)\}|(?P<letter>\w))|\\x\{(?P<code>[0-9A-Fa-f]+)\}"
    r"|\\Q(?P<literal>.*?)(?:\\E|\Z)|\\.|.",
    re.DOTALL,
)
# In Python's syntax: a set, flags, the start of a group, a repetition with its laziness, or any other element.
_ATOM = re.compile(
    r"\[\^?\]?(?:\\.|[^]\\])*\]|\(\?[a-zA-Z]+\)|\((?:\?P<\w+>|\?<?[=!]|\?[-a-zA-Z]*:)?|(?:[*+?]|\{[\d,]+\})\??|\\.|.",
    re.DOTALL,
)
_FLAGS = re.compile(r"(\(\?[a-zA-Z]+\))*")
_SURROGATES = range(0xD800, 0xE000)
_MOST_BRANCHES = 256


def re2_search(texts: list[str], expression: str) -> Tensor:
    """Whether each text holds a match. Arrow has RE2 itself, so the syntax is exact and this takes linear time."""
    import pyarrow as pa
    from pyarrow import compute

    return compute.match_substring_regex(pa.array(texts, pa.large_string()), expression).to_numpy(zero_copy_only=False)


class LongestPattern:
    """Takes the longest match at a place, where Python takes the first alternative that matches.

    `branches` spell the alternatives out, if there are any. Those inside a repetition are still tried in order.
    Classes such as \\w are ASCII, unless the pattern starts with Python's (?u).
    """

    def __init__(self, pattern: str) -> None:
        flags = 0 if pattern.startswith("(?u)") else re.ASCII
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                rest = _FLAGS.sub("", translated := _translate(pattern), count=1)
                start, atoms = translated.removesuffix(rest), [*map(_greedy, _ATOM.findall(rest))]
                self.whole = re.compile(start + "".join(atoms), flags)
                branches = _branches(deque(atoms))
                self.branches = [re.compile(start + branch, flags) for branch in branches] if branches[1:] else []
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise ValueError(f"its pattern {quoted(pattern)} is not supported: {error}") from None

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Of the matches that are not empty."""
        end = 0
        while end < len(text) and (first := self.whole.search(text, end)):
            start = first.start()
            end = max([first.end(), *(found.end() for branch in self.branches if (found := branch.match(text, start)))])
            if end > start:
                yield start, end
            end = max(end, start + 1)

    def split(self, text: str) -> list[str]:
        if not self.branches:
            return self.whole.split(text)[:: self.whole.groups + 1]
        edges = [0, *(edge for span in self.spans(text) for edge in span), len(text)]
        return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _greedy(atom: str) -> str:
    return atom[0] + atom[1:].removesuffix("?") if atom[0] in "*+?{" else atom


def _branches(atoms: deque[str]) -> list[str]:
    """Patterns that together match what the atoms do, up to the end of their group."""
    done, current = list[str](), [""]
    while atoms and (atom := atoms.popleft()) != ")":
        if atom == "|":
            done, current = [*done, *current], [""]
            continue
        options = [atom]
        if atom[0] == "(" and atom[-1] != ")":
            inner = _branches(atoms)
            is_closed = atom[-1] in "=!" or (atoms and atoms[0][0] in "*+{")
            inner = ["|".join(inner)] if is_closed or len(current) * len(inner) > _MOST_BRANCHES else inner
            options = [f"{atom}{branch})" for branch in inner]
        current = [start + option for start in current for option in options]
    return [*done, *current]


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
            ranges = _category_ranges(
                match["category"] or match["letter"], inside=(match["p"] == "p") != bool(match["outside"])
            )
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
def _category_ranges(name: str, inside: bool) -> str:
    """The characters inside or outside a general category or a script of Unicode, as they are written in a set."""
    characters = [chr(code) for code in range(sys.maxunicode + 1) if code not in _SURROGATES]
    if len(name) <= 2 and name != "Yi":
        members = [unicodedata.category(character).startswith(name) for character in characters]
    else:  # Python has no table of scripts.
        members = re2_search(characters, rf"\p{{{name}}}").tolist()
    if not any(members) and name != "Cs":
        raise ValueError(f"{name} is not a general category of Unicode")
    runs = ([*run] for member, run in groupby(range(len(members)), members.__getitem__) if member == inside)
    return "".join(rf"\U{ord(characters[run[0]]):08x}-\U{ord(characters[run[-1]]):08x}" for run in runs)
