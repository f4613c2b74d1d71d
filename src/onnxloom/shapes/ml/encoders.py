"""LabelEncoder, CategoryMapper and OneHotEncoder."""

from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.encoders import decode_categories, decode_label_encoder
from onnxloom.opset.ml_attributes import INT64, score_dtype
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import STRING


@rule("LabelEncoder", "CategoryMapper", domain=ML)
def two_way_mapper(x: ShapeResult) -> ShapeResult:
    return x.astype(None if x.dtype is None else INT64 if x.dtype == STRING else STRING)


@rule("LabelEncoder", since=2, domain=ML)
def label_encoder(x: ShapeResult, *, node: Node) -> ShapeResult:
    return x.astype(decode_label_encoder(node).values.dtype)


@rule("OneHotEncoder", domain=ML)
def one_hot_encoder(x: ShapeResult, *, node: Node) -> ShapeResult:
    return ShapeResult.tensor(score_dtype(node), (*x.dims, decode_categories(node).size))
