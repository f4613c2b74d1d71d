"""The operators that prepare features."""

import math

import numpy as np

from onnxloom.composites.ml.operands import Trained, element_type, features, foreign_op, numbers, weight, working
from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var, nonzero, where
from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.encoders import NO_CATEGORY, decode_categories
from onnxloom.kernels.ml.preprocessing import NORMS, decode_imputer, decode_widths
from onnxloom.opset.ml_attributes import FLOAT32, FLOAT64, INT64, read_choice, read_list, score_dtype
from onnxloom.values import STRING, Tensor


@composite("Scaler", domain=ML)
def scaler(x: Var, *, node: Node, trained: Trained) -> Var:
    x = working(x, node)
    for name, op_type in (("offset", "Sub"), ("scale", "Mul")):
        if size := read_list(node, name, FLOAT32).size:
            positions = np.array(0) if size == 1 and not x.rank else None
            x = x.op(op_type, weight(node, name, x, trained, positions))
    return x.cast(score_dtype(node))


@composite("Normalizer", domain=ML)
def normalizer(x: Var, *, node: Node) -> Var:
    norm, x, last = read_choice(node, "norm", NORMS), working(x, node), [x.rank - 1]
    if norm == "L1":
        size = x.op("Abs").sum(last, keep=True)
    else:
        size = x.reduce("ReduceMax" if norm == "MAX" else "ReduceSumSquare", last, keep=True)
    # The root comes after the guard, so that a row of zeros has a finite gradient.
    size = nonzero(size)
    return (x / (size.op("Sqrt") if norm == "L2" else size)).cast(score_dtype(node))


@composite("Binarizer", domain=ML)
def binarizer(x: Var, *, threshold: float) -> Var:
    given = element_type(x)
    return (features(x, given if given.kind == "f" else FLOAT64) > threshold).cast(given)


@composite("Imputer", domain=ML)
def imputer(x: Var, *, node: Node) -> Var:
    replaced, imputed = decode_imputer(node)
    dtype = element_type(x)
    if dtype.kind == "f":
        missing = x.op("IsNaN") if math.isnan(replaced) else x.equals(replaced)
    else:
        missing = features(x, INT64 if isinstance(replaced, int) else FLOAT64).equals(replaced)
    return where(missing, numbers(imputed.astype(dtype), x), x)


@composite("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Var, indices: Var) -> Var:
    flat = indices if len(indices.known_shape or ()) == 1 else indices.reshape(-1)
    picked = x.op("Gather", flat, axis=x.rank - 1)
    return picked if x.rank > 1 else picked.unsqueeze(0)


@composite("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Var, node: Node) -> Var:
    pairs = zip(inputs, decode_widths(node), strict=True)
    first, *others = (_of_width(features(x, score_dtype(node)), width) for x, width in pairs)
    return first.op("Concat", *others, axis=1)


def _of_width(x: Var, width: int) -> Var:
    """A matrix, cut or filled up with zeros to `width` columns."""
    matrix = x if x.rank == 2 else x.op("Flatten", axis=int(x.rank > 1))
    given = matrix.shape[1]
    if given == width:
        return matrix
    if not isinstance(given, int) or given < width:
        matrix = matrix.op("Pad", [0, 0, 0, width])
    return matrix.op("Slice", [0], [width], [1])


@composite("OneHotEncoder", domain=ML)
def one_hot_encoder(x: Var, *, node: Node, zeros: int) -> Var:
    categories, given, rank = decode_categories(node), element_type(x), x.rank
    listed, is_text = categories.tolist(), categories.dtype == STRING
    if is_text != (given == STRING):
        raise ValueError("its categories are of another type than its input")
    last_places = {category: place for place, category in enumerate(listed)}
    if is_text:
        categories = np.arange(len(listed))
        table = {"keys_strings": list(last_places), "values_int64s": list(last_places.values())}
        table = table if node.version > 1 else {"classes_strings": listed}
        x = foreign_op(x, "LabelEncoder", ML, node.version, **table, default_int64=len(listed))
        if not zeros:
            # An unknown category is then an index out of range.
            x = numbers(categories, x).op("Gather", x)
    elif given.kind == "f":
        x = where(x.op("Abs") < -NO_CATEGORY, x, NO_CATEGORY)
    matches = _matches(x.cast(INT64).unsqueeze(rank), categories, list(last_places.values()))
    encoded = matches.cast(score_dtype(node))
    if is_text or zeros:
        return encoded
    misses = 1 - encoded.reduce("ReduceMax", [rank], keep=True)
    return encoded * numbers([1], encoded).op("Gather", misses.cast(INT64))


def _matches(codes: Var, categories: Tensor, last_places: list[int]) -> Var:
    """The last of equal categories wins."""
    matches = codes.equals(numbers(categories, codes))
    if len(last_places) == len(categories):
        return matches
    return matches.op("And", numbers(np.isin(range(len(categories)), last_places), matches))
