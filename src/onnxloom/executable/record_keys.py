"""The keys of rows that are given as dicts."""

import difflib
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from onnxloom.errors import FeedError, listed, quoted

Records: TypeAlias = Sequence[Mapping[Any, Any]]

_ALIKE = 0.65


def keys_of(records: Records) -> tuple[Any, ...]:
    """In the order in which they first appear."""
    keys: dict[Any, Any] = {}
    for record in records:
        keys.update(record)
    return tuple(keys)


def check_keys(records: Records, keys: Sequence[Any], used: Collection[int]) -> None:
    """A record may lack a key that is `used`, but not have a misspelling in its place.

    A key may be one if it is not used and is in no record together with the other. It is refused if they look alike.
    """
    spare = [key for position, key in enumerate(keys) if position not in used]
    if not spare or all(len(record) == len(keys) for record in records):
        return
    layouts = {frozenset(record) for record in records}
    for wanted in (keys[position] for position in used):
        companions = frozenset().union(*(layout for layout in layouts if wanted in layout))
        others = {str(key).casefold(): key for key in spare if key not in companions}
        if close := difflib.get_close_matches(str(wanted).casefold(), others, 1, _ALIKE):
            key = others[close[0]]
            row = next(row for row, record in enumerate(records) if key in record)
            raise FeedError(
                f"In row {row} (counting from 0), the record has the key {quoted(key)} where others have "
                f"{quoted(wanted)}. Spell them alike, or give {quoted(wanted)} as None if it is missing."
            )
        if others:
            message = f"Some records lack the key {quoted(wanted)}, which is taken as missing."
            warnings.warn(f"{message} Only those have {listed(others.values())}, which is not used.", stacklevel=1)
