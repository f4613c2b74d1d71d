"""Seeded random nodes of the classical and text operators, within what onnxruntime implements."""

import numpy as np

from support.models import single_node

WORDS = ["a", "b", "Cc", "dd", "the", "Äö", "", "x y"]


def ml_node(op_type, inputs, n_outputs=1, opset=3, **attributes):
    lists = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
    return single_node(op_type, inputs, opset, "ai.onnx.ml", n_outputs, **lists)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def numbers(rng, shape, dtype=None):
    return (2 * rng.normal(size=shape)).astype(dtype or pick(rng, "f4", "f8", "i8", "i4"))


def rows(rng, dtype=None):
    return numbers(rng, (pick(rng, 1, 2, 40), rng.integers(1, 6)), dtype)


def words(rng, shape):
    return rng.choice(np.array(WORDS, object), shape)


def any_shape(rng):
    return pick(rng, (1,), (1, 1), (6,), (5, 1), (4, 3))


def labels(rng, count, integers="classlabels_ints"):
    return pick(rng, {"classlabels_strings": [f"c{i}" for i in range(count)]}, {integers: list(range(5, 5 + count))})


def scaler(rng):
    x = rows(rng)
    offset, scale = rng.normal(size=(2, pick(rng, 1, x.shape[1])))
    return ml_node("Scaler", [pick(rng, x, x[0])], offset=offset, scale=scale)


def normalizer(rng):
    x = rows(rng)
    x[0] *= pick(rng, 0, 1)
    return ml_node("Normalizer", [pick(rng, x, x[0])], norm=pick(rng, "MAX", "L1", "L2"))


def binarizer(rng):
    return ml_node("Binarizer", [rows(rng, "f4").round()], threshold=pick(rng, 0.0, 1.0, -0.5))


def imputer(rng):
    x = rows(rng, pick(rng, "f4", "i8"))
    values = numbers(rng, pick(rng, 1, x.shape[1]), x.dtype)
    if x.dtype.kind == "i":
        return ml_node("Imputer", [x], imputed_value_int64s=values, replaced_value_int64=1)
    x[x > 1] = replaced = pick(rng, np.nan, 0.0, -1.0)
    return ml_node("Imputer", [x], imputed_value_floats=values, replaced_value_float=replaced)


def array_feature_extractor(rng):
    shape = pick(rng, (4,), (3, 4), (2, 3, 4))
    x = pick(rng, numbers, words)(rng, shape)
    return ml_node("ArrayFeatureExtractor", [x, rng.integers(4, size=pick(rng, (1,), (5,), (2, 3)))])


def feature_vectorizer(rng):
    dtype = pick(rng, "f4", "f8", "i8")
    inputs = [numbers(rng, (3, rng.integers(1, 4)), dtype) for _ in range(rng.integers(1, 4))]
    widths = [max(1, x.shape[1] + pick(rng, 0, 0, -1, 1)) for x in inputs]
    return ml_node("FeatureVectorizer", inputs, inputdimensions=widths)


def one_hot_encoder(rng):
    if rng.random() < 0.5:
        return ml_node("OneHotEncoder", [words(rng, any_shape(rng))], opset=pick(rng, 1, 3), cats_strings=WORDS[2:])
    return ml_node("OneHotEncoder", [numbers(rng, any_shape(rng), pick(rng, "f4", "f8", "i8"))], cats_int64s=[2, -1, 0])


def linear_regressor(rng):
    x, targets = rows(rng, "f4"), pick(rng, 1, 3)
    transform = pick(rng, "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO") if targets > 1 else "NONE"
    weights = {"coefficients": rng.normal(size=targets * x.shape[1]), "intercepts": rng.normal(size=targets)}
    return ml_node("LinearRegressor", [x], targets=targets, post_transform=transform, **weights)


def linear_classifier(rng):
    x, count = rows(rng), pick(rng, 2, 3, 7)
    transform = pick(rng, "NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")
    weights = {"coefficients": rng.normal(size=count * x.shape[1]), "intercepts": rng.normal(size=count)}
    return ml_node("LinearClassifier", [x], 2, post_transform=transform, **weights, **labels(rng, count))


def svm_kernel(rng, count, width):
    return {
        "kernel_type": pick(rng, "LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [0.1, 0.5, pick(rng, 1.0, 2.0, 3.0)],
        "support_vectors": rng.normal(size=count * width),
    }


def svm_regressor(rng):
    x, count = rows(rng, "f4"), pick(rng, 0, 1, 9)
    kernel = svm_kernel(rng, count, x.shape[1]) if count else {"kernel_params": [0.0] * 3}
    weights = {"coefficients": rng.normal(size=count or x.shape[1]), "rho": rng.normal(size=1)}
    return ml_node("SVMRegressor", [x], n_supports=count, one_class=pick(rng, 0, 0, 1), **kernel, **weights)


def svm_classifier(rng):
    x, classes = rows(rng), pick(rng, 2, 3, 5)
    sizes, pairs = rng.integers(1, 4, classes), classes * (classes - 1) // 2
    attributes = svm_kernel(rng, sizes.sum(), x.shape[1]) | {
        "vectors_per_class": sizes,
        "coefficients": rng.normal(size=sizes.sum() * (classes - 1)),
        "rho": rng.normal(size=pairs),
    }
    if rng.random() < 0.5:
        attributes |= {"prob_a": -rng.random(pairs), "prob_b": rng.normal(size=pairs)}
    elif classes > 2 and rng.random() < 0.3:
        attributes = {"coefficients": rng.normal(size=classes * x.shape[1]), "rho": [0.5], "kernel_params": [0.0] * 3}
    return ml_node("SVMClassifier", [x], 2, **attributes, **labels(rng, classes))


def cdist(rng):
    a = rows(rng, pick(rng, "f4", "f8"))
    b = numbers(rng, (4, a.shape[1]), a.dtype) + 9
    return single_node("CDist", [a, b], 1, "com.microsoft", metric=pick(rng, "euclidean", "sqeuclidean"))


def label_encoder(rng):
    pools = {"strings": np.array(WORDS, object), "int64s": np.arange(-4, 4), "floats": np.arange(8, dtype="f") / 2}
    keys, values = pick(rng, *pools), pick(rng, *pools)
    tables = {f"keys_{keys}": rng.permutation(pools[keys])[:5], f"values_{values}": pools[values][:5]}
    default = pick(rng, {}, {f"default_{values[:-1]}": pools[values].tolist()[-1]})
    return ml_node("LabelEncoder", [rng.choice(pools[keys], any_shape(rng))], opset=2, **tables, **default)


def two_way_mapper(rng):
    x = pick(rng, words(rng, any_shape(rng)), numbers(rng, any_shape(rng), "i8"))
    default = {"default_string": "?"} if x.dtype.kind == "i" else {"default_int64": 7}
    if rng.random() < 0.5:
        return ml_node("LabelEncoder", [x], opset=1, classes_strings=WORDS[:4], **default)
    return ml_node("CategoryMapper", [x], cats_strings=WORDS[:4], cats_int64s=[3, -1, 0, 1], **default)


def zip_map(rng):
    x = rows(rng, "f4")
    return ml_node("ZipMap", [pick(rng, x, x[0])], **labels(rng, x.shape[1], "classlabels_int64s"))


def string_normalizer(rng):
    x = rng.choice(np.array(["a", "The", "the", "Bb"], object), pick(rng, (1,), (5,), (1, 4)))
    attributes = {"case_change_action": pick(rng, "NONE", "LOWER", "UPPER"), "is_case_sensitive": pick(rng, 0, 1)}
    return single_node("StringNormalizer", [x], locale="C", **attributes, **pick(rng, {}, {"stopwords": ["the", "a"]}))


def sentences(rng):
    shape = any_shape(rng)
    letters = list("aab1 é,._Z")
    return np.array(
        ["".join(rng.choice(letters, rng.integers(12))) + "ab" for _ in range(np.prod(shape))], object
    ).reshape(shape)


def tokenizer(rng):
    patterns = ("[a-z]+", r"\w+", r"[[:alpha:]\d]+", r"\pL+", r"[^\p{Ll} ]+|(ab)+", ".", r"\x{e9}|\Q.\E|b")
    split = pick(rng, {"tokenexp": pick(rng, *patterns)}, {"separators": pick(rng, [""], [" ", ","], [r"\.", "1+"])})
    shortest = 1 if split.get("separators") == [""] or split.get("tokenexp") in patterns[4:] else pick(rng, 1, 2)
    attributes = {"mark": pick(rng, 0, 1), "mincharnum": shortest, "pad_value": "#"}
    return single_node("Tokenizer", [sentences(rng)], 1, "com.microsoft", **attributes, **split)


def regex_full_match(rng):
    pattern = pick(rng, r"\w+", r"a|.*b", r"[[:alpha:]\pL]*", r"(?i)z.*", r"\PL.*\z")
    return single_node("RegexFullMatch", [sentences(rng)], pattern=pattern)


def string_split(rng):
    attributes = pick(rng, {}, {"delimiter": ","}, {"delimiter": "a"}) | pick(rng, {}, {"maxsplit": 1})
    return single_node("StringSplit", [sentences(rng)], n_outputs=2, **attributes)


def string_concat(rng):
    return single_node("StringConcat", [words(rng, (3, 1)), words(rng, pick(rng, (1,), (3, 2), (4,)))])


def tf_idf_vectorizer(rng):
    grams = [np.unique(rng.integers(3, size=(pick(rng, 0, 3, 8) if n < 3 else 9, n)), axis=0) for n in (1, 2, 3)]
    pool, count = np.concatenate([g.ravel() for g in grams]), sum(map(len, grams))
    x, low, mode = (
        rng.integers(4, size=pick(rng, (9,), (3, 7), (2, 1))),
        pick(rng, 1, 2, 3),
        pick(rng, "TF", "IDF", "TFIDF"),
    )
    attributes = {
        "mode": mode,
        "min_gram_length": low,
        "max_gram_length": int(rng.integers(low, 4)),
        "max_skip_count": pick(rng, 0, 1, 20),
        "ngram_counts": np.cumsum([0, *(g.size for g in grams[:2])]).tolist(),
        # onnxruntime weighs by output column, and the specification by n-gram: keep the two the same.
        "ngram_indexes": (rng.permutation(count) if mode == "TF" else np.arange(count)).tolist(),
        "weights": rng.random(count).tolist(),
    }
    if rng.random() < 0.5:
        return single_node("TfIdfVectorizer", [x], pool_int64s=pool.tolist(), **attributes)
    texts = np.array(WORDS, object)
    return single_node("TfIdfVectorizer", [texts[x]], pool_strings=texts[pool].tolist(), **attributes)


# These have expansions.
NUMERIC_FAMILIES = (
    *(scaler, normalizer, binarizer, imputer, array_feature_extractor, feature_vectorizer, one_hot_encoder),
    *(linear_regressor, linear_classifier, svm_regressor, svm_classifier, cdist),
)
OTHER_FAMILIES = (
    *(label_encoder, two_way_mapper, zip_map),
    *(string_normalizer, tokenizer, regex_full_match, string_split, string_concat, tf_idf_vectorizer),
)
