"""A vectorizer's `strip_accents`. It changes each character alone, so a table can say into what."""

import sys
import unicodedata
from copy import copy
from typing import Any

from onnxloom.converting.loops import while_any
from onnxloom.converting.writer import INT64, Matrix, elementwise, where
from onnxloom.graph.model import MICROSOFT, ML

_ASCII = r"[\x00-\x7f]"
# No character is changed into this, so it marks one that stays.
_KEPT = "\N{LATIN SMALL LETTER A WITH GRAVE}"


def without_accents(texts: Matrix, vectorizer: Any) -> Matrix:
    """`texts` is a vector. "unicode" keeps the other characters beyond ASCII, and "ascii" drops them."""
    strip = copy(vectorizer).set_params(lowercase=False).build_preprocessor()
    keeps_others = vectorizer.strip_accents == "unicode"
    writer, characters = texts.writer, map(chr, range(0x80, sys.maxunicode + 1))
    changed = [
        char for char in characters if unicodedata.combining(char) or not unicodedata.is_normalized("NFKD", char)
    ]
    table = {char: plain for char in changed if (plain := strip(char)) or keeps_others}
    # A run of ASCII is one piece, so most texts have few to join.
    options: dict[str, Any] = {"mark": 0, "mincharnum": 1, "pad_value": "", "tokenexp": f"{_ASCII}+|(?s:.)"}
    pieces = texts.op("Tokenizer", domain=MICROSOFT, **options)
    found = pieces.op(
        "LabelEncoder", domain=ML, keys_strings=list(table), values_strings=list(table.values()), default_string=_KEPT
    )
    others = (
        pieces if keeps_others else where(pieces.op("RegexFullMatch", dtype=bool, pattern=f"{_ASCII}+"), pieces, "")
    )
    plain = where(found.equals(_KEPT), others, found)
    counts = pieces.equals("").op("Not").astype(INT64).row_sums()

    def turn(done: Matrix, place: Matrix) -> tuple[Matrix, list[Matrix]]:
        piece = plain.op("GatherElements", place.name, width=1, axis=1)
        return place + 1 < counts, [elementwise("StringConcat", done, piece), place + 1]

    joined, _ = while_any(counts > 0, [where(counts > 0, "", ""), counts * 0], turn)
    return joined.op("Reshape", writer.constant([-1], INT64))
