"""Regular expressions on RE2, whose syntax models use. It is imported only for a model that has one."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onnxloom.errors import quoted

# What matches exactly one character, whatever stands around it: a set, an escape or a plain character.
_CHARACTER = r"(?:\[\^?(?:[^][\\]|\\.|\[:\w+:\])+\]|\\[dswDSW\W]|\\[pP](?:\{\w+\}|\w)|[^][\\^$|()*+?{}])"
_SEPARATOR = re.compile(rf"{_CHARACTER}\+?")
# Such as [a-z]+, \w\w+ and \b\w{2,}\b. Around a run of \w, a \b says nothing new.
_RUN = re.compile(
    rf"(?P<edge>\\b(?=\\w))?(?P<member>{_CHARACTER})(?:(?P<again>(?P=member))?\+|\{{(?P<least>[1-9]\d*),\}})(?(edge)\\b)"
)
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]|\\[pPx0-7]")
_ASCII = "".join(map(chr, range(128)))
# Where `str.split` cuts. The ideographic space is the last.
_WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_MOST_REMEMBERED_CHARACTERS = 1 << 16


def compiled(expression: str) -> Any:
    """Of the matches that start at one place, it takes the longest."""
    import re2

    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = True, True, False
    try:
        return re2.compile(expression, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise ValueError(f"its pattern {quoted(expression)} is not valid RE2: {cause[:200]}") from None


def token_finder(expression: str, least: int) -> Callable[[str], list[str]]:
    """Gives the matches in a text. The caller drops any that has fewer than `least` characters."""
    pattern = compiled(expression)
    if run := _RUN.fullmatch(expression):
        member, shortest = compiled(run["member"]), int(run["least"] or (2 if run["again"] else 1))
        if cut := _cutter(expression, lambda character: member.fullmatch(character) is None):
            return cut if shortest == 1 else lambda text: [token for token in cut(text) if len(token) >= shortest]
    return lambda text: list(_matches(pattern, text.encode(), least))


def _matches(pattern: Any, text: bytes, least: int) -> Iterator[str]:
    """In bytes, because the package would encode a string again for each search."""
    position = 0
    while position < len(text) and (match := pattern.search(text, position)):
        start, position = match.span()
        token = text[start:position].decode()
        if len(token) >= least:
            yield token
        else:
            # A longer match may start inside one that is too short.
            position = start + len(text[start : start + 4].decode(errors="ignore")[:1].encode())


def splitter(separators: Sequence[str]) -> Callable[[str], list[str]]:
    """Splits a text at each separator in turn. Some pieces may be empty."""
    patterns = [compiled(separator) for separator in separators]

    def separates(character: str) -> bool:
        return any(pattern.fullmatch(character) for pattern in patterns)

    if all(map(_SEPARATOR.fullmatch, separators)) and (cut := _cutter("".join(separators), separates)):
        return cut

    def split(text: str) -> list[str]:
        tokens = [text]
        for pattern in patterns:
            tokens = [piece for token in tokens for piece in pattern.split(token)[:: pattern.groups + 1]]
        return tokens

    return split


def _cutter(expression: str, separates: Callable[[str], bool]) -> Callable[[str], list[str]] | None:
    """Cuts a text at single characters. Asking RE2 once about each is far quicker than a search for each token."""
    # All separators are replaced by this one.
    blank = next(filter(separates, " " + _ASCII), None)
    if blank is None:
        return None
    table = _Blanking(separates, blank)
    # With None, `split` cuts at any white space and keeps no empty piece.
    at = None if all(map(separates, _WHITE_SPACE)) else blank
    if _BEYOND_ASCII.search(expression):
        return lambda text: text.translate(table).split(at)
    # All other characters are alike to it, so it can work on the bytes of UTF-8.
    high_bytes = blank.encode() * 128 if separates("\xe9") else bytes(range(128, 256))
    byte_table = _ASCII.translate(table).encode() + high_bytes
    return lambda text: text.encode(errors="surrogatepass").translate(byte_table).decode().split(at)


class _Blanking(dict[int, str]):
    """A table for `str.translate` that fills itself."""

    def __init__(self, separates: Callable[[str], bool], blank: str) -> None:
        self._separates, self._blank = separates, blank

    def __missing__(self, code: int) -> str:
        if len(self) >= _MOST_REMEMBERED_CHARACTERS:
            self.clear()
        self[code] = character = self._blank if self._separates(chr(code)) else chr(code)
        return character
