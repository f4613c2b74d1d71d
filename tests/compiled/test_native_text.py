"""N-grams counted in native code, and tokens that reach them as numbers."""

import itertools

import numpy as np
import onnxruntime
import pytest
import re2
from onnx import TensorProto, helper

import onnxloom
from support.models import assert_same, run, single_node
from support.native import check_native, kernels_run

WORDS = ["a", "bb", "Cc", "déjà", "x_1", "#", "\x02", "vu"]


def counter_attributes(random, tokens, pool_name):
    longest = int(random.integers(1, 5))
    pool, starts, count = [], [], 0
    for length in range(1, longest + 1):
        grams = list(itertools.product(tokens, repeat=length))
        picked = random.permutation(len(grams))[: random.integers(length == longest, 40)]
        starts.append(len(pool))
        pool += [token for number in picked for token in grams[number]]
        count += len(picked)
    return {
        pool_name: pool,
        "ngram_counts": starts,
        "ngram_indexes": random.permutation(count + 3)[:count].tolist(),
        "weights": random.normal(size=count).tolist(),
        "mode": random.choice(["TF", "IDF", "TFIDF"]).item(),
        "min_gram_length": int(random.integers(1, longest + 1)),
        "max_gram_length": longest,
        "max_skip_count": int(random.choice([0, 0, 1, 3, 2**62])),
    }


def pipeline(tokenizer, counter, shape, outputs=("Y",)):
    nodes = [
        helper.make_node("Tokenizer", ["X"], ["tokens"], domain="com.microsoft", pad_value="#", **tokenizer),
        helper.make_node("Flatten", ["tokens"], ["flat"]),
        helper.make_node("TfIdfVectorizer", ["flat"], ["Y"], **counter),
    ]
    inputs = [helper.make_tensor_value_info("X", TensorProto.STRING, shape)]
    graph = helper.make_graph(nodes, "text", inputs, [helper.make_empty_tensor_value_info(name) for name in outputs])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def documents(random, shape):
    texts = [" ".join(random.choice([*WORDS, "other", ","], random.integers(0, 40))) for _ in range(np.prod(shape))]
    return np.array(texts, object).reshape(shape)


@pytest.mark.parametrize("seed", range(24))
def test_integer_ngrams_are_counted_natively(seed):
    random = np.random.default_rng(seed)
    dtype, shape = (np.int32, np.int64)[seed % 2], [(30,), (1, 1), (7, 3), (150, 21)][seed // 2 % 4]
    tokens = [0, -1, 5, np.iinfo(dtype).max, np.iinfo(dtype).min]
    x = random.choice(np.array([*tokens, 9], dtype), shape)
    check_native(
        *single_node("TfIdfVectorizer", [x], **counter_attributes(random, tokens, "pool_int64s")), rtol=0, atol=0
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_text_pipeline_gives_the_answers_of_the_graph_as_written(seed):
    random, columns = np.random.default_rng(seed), [(), (1,), (2,)][seed % 3]
    splitting = [{"tokenexp": "[a-zA-Z0-9_]+"}, {"tokenexp": r"\S+"}, {"separators": [" "]}, {"tokenexp": "."}][
        seed % 4
    ]
    tokenizer = {"mark": int(random.integers(2)), "mincharnum": int(random.integers(1, 3)), **splitting}
    model = pipeline(tokenizer, counter_attributes(random, WORDS, "pool_strings"), ["N", *columns])
    compiled, plain = (onnxloom.InferenceSession(model, engine=engine) for engine in ("compiled", "numpy"))
    batches = [documents(random, (rows, *columns)) for rows in (1, 1, 1, 0, 5, 5, 60)]
    for x in (*batches, np.full((2, *columns), "", object), np.full((1, *columns), "", object)):
        assert_same(compiled.run(None, {"X": x}), plain.run(None, {"X": x}), 0, 0)
    assert {"numpy:token_numbers", "native:ngrams"} <= set(kernels_run(compiled, {"X": batches[-1]}))


def test_tokens_that_are_also_an_output_stay_text():
    random = np.random.default_rng(0)
    counter = counter_attributes(random, WORDS, "pool_strings") | {"mode": "TF", "max_skip_count": 1}
    model = pipeline({"mark": 0, "mincharnum": 1, "separators": [" "]}, counter, ["N"], ("flat", "Y"))
    feeds = {"X": documents(random, (9,))}
    want = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert want[1].any()
    assert_same(onnxloom.InferenceSession(model).run(None, feeds), want, 0, 0)


def test_a_tokenizer_of_the_users_own_is_kept():
    counter = {"pool_strings": ["a", "b"], "ngram_counts": [0], "ngram_indexes": [0, 1], "mode": "TF"}
    counter |= {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
    model = pipeline({"mark": 0, "mincharnum": 1, "tokenexp": "."}, counter, ["N"])
    operators = {("com.microsoft", "Tokenizer"): lambda x, **_: np.full((len(x), 3), "b", object)}
    assert onnxloom.InferenceSession(model, operators=operators).run(None, {"X": ["a"]})[0].tolist() == [[0, 3]]


@pytest.mark.parametrize(
    "pattern", [r"[a-zA-Z0-9_]+", r"\w+", r"\d+", r"[^,a]+", r"[^\s,]+", r"[a\]+b]+", r"[a-f]{1,2}"]
)
def test_runs_of_one_class_are_the_matches_of_the_pattern(pattern):
    random = np.random.default_rng(0)
    for characters in (list(map(chr, range(1, 128))), list("ab1 ,é\xa0")):
        text = "".join(random.choice(characters, 600))
        attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": pattern}
        (tokens,) = run(*single_node("Tokenizer", [np.array([text], object)], 1, "com.microsoft", **attributes))
        assert tokens.tolist() == [re2.findall(pattern, text)]
