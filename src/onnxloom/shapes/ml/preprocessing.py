"""Operators that scale, fill in, pick and join numeric features."""

import math

from onnxloom.graph.mapped import check_readable
from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.preprocessing import decode_imputer, decode_scaler, decode_widths
from onnxloom.opset.ml_attributes import score_dtype
from onnxloom.shapes.context import Context
from onnxloom.shapes.ml.scores import rows_and_columns
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import UNKNOWN, ShapeResult
from onnxloom.values import Tensor


def _with_features(x: ShapeResult, context: Context, *lists: Tensor) -> ShapeResult:
    """`x`, whose last axis must match each list that has an entry for each feature."""
    widths = [values.size for values in lists if values.ndim]
    if not widths or x.shape is None:
        return x
    if not x.rank:
        raise ValueError("a scalar has no features")
    return x.like((*x.dims[:-1], context.equal(x.dims[-1], *widths)))


@rule("Scaler", domain=ML)
def scaler(x: ShapeResult, *, node: Node, context: Context) -> ShapeResult:
    return _with_features(x, context, *decode_scaler(node)).astype(score_dtype(node))


@rule("Imputer", domain=ML)
def imputer(x: ShapeResult, *, node: Node, context: Context) -> ShapeResult:
    return _with_features(x, context, decode_imputer(node)[1])


@rule("Normalizer", domain=ML)
def normalizer(x: ShapeResult, *, node: Node) -> ShapeResult:
    rows_and_columns(x)
    return x.astype(score_dtype(node))


@rule("Binarizer", domain=ML)
def binarizer(x: ShapeResult) -> ShapeResult:
    return x


@rule("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: ShapeResult, indices: ShapeResult, *, context: Context) -> ShapeResult:
    if not x.rank:
        raise ValueError("a scalar has no features")
    if indices.array is not None and indices.array.size:
        check_readable(indices.array)
        needed = max(int(indices.array.max()) + 1, -int(indices.array.min()))
        context.at_most(needed, x.dims[-1])
    count = None if indices.shape is None else math.prod(indices.dims)
    return x.like((*(x.dims[:-1] or (1,)), count))


@rule("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: ShapeResult, node: Node, context: Context) -> ShapeResult:
    counts = [x.dims[0] if x.rank > 1 else 1 for x in inputs if x.shape is not None]
    rows = context.equal(*counts) if counts else UNKNOWN
    return ShapeResult.tensor(score_dtype(node), (rows, sum(decode_widths(node))))
