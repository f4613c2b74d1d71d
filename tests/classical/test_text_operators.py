"""Corners of the text operators that onnxruntime cannot check."""

import numpy as np
import pytest

import onnxloom
from support.models import run, single_node

NGRAMS = {"mode": "TFIDF", "min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "ngram_counts": [0, 2]}
TOKENS = np.array([[4, 5, 4]])


def texts(*items):
    return np.array(items, object)


def tokenizer(*items, **attributes):
    return single_node(
        "Tokenizer", [texts(*items)], 1, "com.microsoft", mark=0, mincharnum=1, pad_value="#", **attributes
    )


def test_case_follows_unicode_in_a_locale_that_is_not_installed():
    attributes = {"case_change_action": "UPPER", "stopwords": ["ÉTÉ"], "locale": "xx_XX"}
    assert run(*single_node("StringNormalizer", [texts("été", "déjà")], **attributes))[0].tolist() == ["DÉJÀ"]


def test_no_rows_stay_no_rows():
    assert run(*single_node("StringNormalizer", [texts()], stopwords=["a"]))[0].shape == (0,)
    assert run(*tokenizer(tokenexp="a"))[0].shape == (0, 0)


@pytest.mark.parametrize(
    ("pattern", "want"),
    [(r"\w+", ["d", "j", "x"]), (r"(?u)\w+", ["déjà", "x"]), (r"[]x]+", ["]x"]), (r"x*", ["x"]), (r"\PL", ["]"])],
)
def test_token_patterns(pattern, want):
    assert run(*tokenizer("déjà]x", tokenexp=pattern))[0].tolist() == [want]


def test_the_longest_match_wins_inside_a_repetition(engine):
    assert run(*tokenizer("abab aab", tokenexp="(a|ab)+"), engine)[0].tolist() == [["abab", "aab"]]
    assert run(*tokenizer("xababy", separators=["(a|ab)+"]), engine)[0].tolist() == [["x", "y"]]


def test_a_pattern_that_would_backtrack_for_ever_ends():
    assert run(*tokenizer("a" * 200 + " ab", tokenexp="(a+)+b"))[0].tolist() == [["ab"]]


def test_a_weight_belongs_to_its_ngram_not_to_its_column():
    attributes = {"pool_int64s": [4, 5, 4, 5], "ngram_indexes": [2, 0, 1], "weights": [1.0, 10.0, 100.0]}
    assert run(*single_node("TfIdfVectorizer", [TOKENS], **NGRAMS, **attributes))[0].tolist() == [[10, 100, 2]]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (tokenizer("a"), "exactly one"),
        (tokenizer("a", tokenexp="("), "pattern"),
        (tokenizer("a", tokenexp="(?u)("), "not valid in Python"),
        (tokenizer("a", separators=[" ", "a(?=b)"]), "not valid RE2"),
        (tokenizer("a", tokenexp=r"\p{Xx}"), "invalid character class"),
        (tokenizer("a", tokenexp=r"\p{Klingon}"), "Klingon"),
        (single_node("RegexFullMatch", [texts("a")], pattern="a)|(b"), "not valid RE2"),
        (single_node("StringNormalizer", [texts("a")], case_change_action="TITLE"), "case_change_action"),
        (single_node("TfIdfVectorizer", [TOKENS], pool_int64s=[4, 5, 4], ngram_indexes=[0], **NGRAMS), "2-grams"),
        (single_node("TfIdfVectorizer", [TOKENS], pool_int64s=[4, 5], ngram_indexes=[0], **NGRAMS), "ngram_indexes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_node_is_refused_at_load(case, cause):
    with pytest.raises(onnxloom.ModelError, match=cause):
        onnxloom.InferenceSession(case[0], engine="numpy")
