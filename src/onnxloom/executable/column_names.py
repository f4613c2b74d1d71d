"""Finds a column by name, allowing for letter case, stray spaces and the exporters' renaming."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

NUMBERED = re.compile(r"(.*?)(\d{1,9})", re.DOTALL)


def are_numbered(names: Sequence[str]) -> bool:
    """Names such as 0, 1, 2 or x1, x2, x3 say no more than their order does."""
    parts = [match.groups() for name in names if (match := NUMBERED.fullmatch(name))]
    numbers = [int(number) for _, number in parts]
    return len(parts) == len(names) and len({stem for stem, _ in parts}) == 1 and numbers == sorted(numbers)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().lower()


def _as_exported(name: str) -> str:
    """skl2onnx replaces each character that is not part of a word."""
    return re.sub(r"\W", "_", _plain(name))


def _as_exported_in_ascii(name: str) -> str:
    """onnxmltools replaces accented letters too."""
    return re.sub(r"[^0-9a-z]", "_", _plain(name))


def _words(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", _plain(name)))


class NameIndex:
    """The positions of a table's column names."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._exact, self._exported, self._loose = (defaultdict[str, list[int]](list) for _ in range(3))
        for position, name in enumerate(self.names):
            self._exact[name].append(position)
            for key in {_as_exported(name), _as_exported_in_ascii(name)}:
                self._exported[key].append(position)
            if words := _words(name):
                self._loose[words].append(position)

    def exactly(self, name: str) -> list[int]:
        return self._exact.get(name, [])

    def fitting(self, name: str) -> list[int]:
        """Punctuation tells `price` from `price %`, and is overlooked only when nothing fits with it."""
        return self._exported.get(_as_exported(name)) or self._loose.get(_words(name), [])

    def count_found(self, names: Iterable[str]) -> int:
        return sum(bool(self.fitting(name)) for name in names)
