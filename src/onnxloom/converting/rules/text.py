"""Counts of words and characters. ONNX has no tokenizer, so this is onnxruntime's, whose patterns are RE2's."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxloom.converting.accents import without_accents
from onnxloom.converting.arithmetic import codes, normalized
from onnxloom.converting.conversion import TRANSFORMERS, Conversion, rule
from onnxloom.converting.features import Features
from onnxloom.converting.letter_case import lower_case
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT32, FLOAT64, INT64, Matrix, elementwise, where
from onnxloom.errors import quoted
from onnxloom.graph.model import MICROSOFT

_SPACES = [character for character in map(chr, range(0x3001)) if character.isspace()]
_SPACE = "".join(f"\\x{{{ord(character):x}}}" for character in _SPACES)
# Python's classes cover Unicode, and RE2's only ASCII.
_CLASSES = {r"\w": r"\pL\pN_", r"\d": r"\p{Nd}", r"\s": _SPACE}
# A run of one class of characters, as in \w\w+, [a-z]+ or \b\w{3,}\b.
_RUN = re.compile(
    r"(?:\(\?u\))?(?P<edge>\\b)?(?P<kind>\\[wS]|\[(?:[^]\\[]|\\[wds\W])+])(?P<more>(?P=kind)*)"
    r"(?:\+|\{(?P<least>[1-9]\d*),})(?P<end>\\b)?"
)
# No token of either kind can be this.
_PAD = ""


@rule(TRANSFORMERS, "CountVectorizer")
def vectorizer(conversion: Conversion, step: Any, x: Features) -> Matrix:
    for option in ("preprocessor", "tokenizer"):
        if getattr(step, option) is not None:
            raise UnreadableError(f"ONNX has no operator for its {option}")
    if callable(step.strip_accents):
        raise UnreadableError("ONNX has no operator for its strip_accents")
    if callable(step.analyzer) or step.input != "content":
        raise UnreadableError("ONNX has no operator for its analyzer or its kind of input")
    if len(x.columns) != 1 or not x.columns[0].is_text:
        raise UnreadableError("it does not get one column of text")
    texts = x.columns[0].alone().op("Reshape", conversion.writer.constant([-1], INT64))
    if step.lowercase:
        texts = lower_case(texts, set("".join([*step.vocabulary_, *(step.get_stop_words() or ())])))
    if step.strip_accents:
        texts = without_accents(texts, step)
    counts = _words(step, texts) if step.analyzer == "word" else _characters(step, texts)
    counts = ((counts > 0) if step.binary else counts).astype(FLOAT32 if step.dtype == np.float32 else FLOAT64)
    return _weighted(step._tfidf, counts) if hasattr(step, "_tfidf") else counts


@rule(TRANSFORMERS, "TfidfTransformer")
def tfidf(conversion: Conversion, step: Any, x: Features) -> Matrix:
    return _weighted(step, x.numbers())


def _weighted(step: Any, counts: Matrix) -> Matrix:
    if step.sublinear_tf:
        counts = where(counts > 0, counts.op("Log") + 1, 0)
    return normalized(counts * step.idf_.astype(counts.dtype) if step.use_idf else counts, step.norm)


def _tokens(texts: Matrix, least: int = 1, **pattern: Any) -> Matrix:
    return texts.op("Tokenizer", domain=MICROSOFT, mark=0, mincharnum=least, pad_value=_PAD, **pattern)


def _words(step: Any, texts: Matrix) -> Matrix:
    run = _RUN.fullmatch(step.token_pattern)
    if run is None or ((run["edge"] or run["end"]) and run["kind"] != r"\w"):
        raise UnreadableError(f"its token_pattern {quoted(step.token_pattern)} is not a run of one class of characters")
    inside = f"^{_SPACE}" if run["kind"] == r"\S" else run["kind"].removeprefix("[").removesuffix("]")
    inside = re.sub(r"\\.", lambda escape: _CLASSES.get(escape[0], escape[0]), inside)
    least = int(run["least"] or 1) + len(run["more"]) // len(run["kind"])
    if (stop_words := step.get_stop_words()) and step.ngram_range[1] > 1:
        # An n-gram reaches across stop words. Each separator cuts what the one before has left, and so drops them.
        outside = inside[1:] if inside.startswith("^") else f"^{inside}"
        stops = "|".join(re.escape(word) for word in sorted(stop_words) if word)
        tokens = _tokens(texts, least, separators=[f"[{outside}]+", f"^(?:{stops})$"])
    else:
        tokens = _tokens(texts, tokenexp=f"[{inside}]{{{least},}}")
    return _counted(step, tokens.op("Flatten", axis=1), lambda term: term.split(" "), "pool_strings")


def _characters(step: Any, texts: Matrix) -> Matrix:
    numbers = {character: n for n, character in enumerate(sorted({" ", *"".join(step.vocabulary_)}))}
    if step.analyzer == "char":
        tokens = _tokens(texts, tokenexp=f"[{_SPACE}]{{2,}}|(?s:.)")
        is_run = tokens.op("RegexFullMatch", dtype=bool, pattern=f"[{_SPACE}]{{2,}}")
        numbered = where(is_run, numbers[" "], codes(tokens, list(numbers), list(numbers.values()), -1))
    else:
        # No term has a space inside it, so two words can share the space between them.
        numbers |= dict.fromkeys(_SPACES, numbers[" "])
        tokens = _tokens(elementwise("StringConcat", elementwise("StringConcat", " ", texts), " "), separators=[""])
        numbered = codes(tokens, list(numbers), list(numbers.values()), -1)
    counts = _counted(step, numbered, lambda term: [numbers[character] for character in term], "pool_int64s")
    if step.analyzer == "char" or " " not in step.vocabulary_:
        return counts
    # The space alone is counted twice for each word.
    words = _tokens(texts, tokenexp=f"[^{_SPACE}]+").equals(_PAD).op("Not").astype(FLOAT32).row_sums()
    is_space = np.arange(counts.width) == step.vocabulary_[" "]
    return counts * (~is_space).astype(FLOAT32) + words * (2 * is_space).astype(FLOAT32)


def _counted(step: Any, tokens: Matrix, split: Callable[[str], Sequence[Any]], pool: str) -> Matrix:
    by_length = defaultdict[int, list[tuple[Sequence[Any], int]]](list)
    for term, column in step.vocabulary_.items():
        by_length[len(parts := split(term))].append((parts, int(column)))
    items, starts, columns = list[Any](), [], []
    for length in range(1, max(by_length) + 1):
        starts.append(len(items))
        for parts, column in by_length[length]:
            items += parts
            columns.append(column)
    # A vocabulary that was given may have terms of other lengths. char_wb counts a short word whole.
    least, most = 1 if step.analyzer == "char_wb" else step.ngram_range[0], step.ngram_range[1]
    if not (lengths := [length for length, terms in by_length.items() if terms and least <= length <= most]):
        raise UnreadableError("no term of its vocabulary is within its ngram_range")
    options = {"min_gram_length": min(lengths), "max_gram_length": max(lengths), "max_skip_count": 0, pool: items}
    options |= {"mode": "TF", "ngram_counts": starts, "ngram_indexes": columns}
    return tokens.op("TfIdfVectorizer", dtype=FLOAT32, width=len(columns), **options)
