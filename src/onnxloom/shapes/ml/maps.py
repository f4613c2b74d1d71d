"""Operators between maps and tensors."""

from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.maps import cast_map_dtype, vocabulary_of, zipmap_keys
from onnxloom.opset.ml_attributes import FLOAT32
from onnxloom.shapes.context import Context
from onnxloom.shapes.ml.scores import rows_and_columns
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("ZipMap", domain=ML)
def zip_map(x: ShapeResult, *, node: Node, context: Context) -> ShapeResult:
    keys, (rows, columns) = zipmap_keys(node), rows_and_columns(x)
    context.equal(columns, keys.size)
    return ShapeResult.sequence(ShapeResult.map(keys.dtype, ShapeResult.tensor(FLOAT32, ())), rows)


@rule("DictVectorizer", domain=ML)
def dict_vectorizer(x: ShapeResult, *, node: Node) -> ShapeResult:
    # The input may be fed as a list of maps, a row each.
    return x.like((None, vocabulary_of(node).size))


@rule("CastMap", domain=ML)
def cast_map(x: ShapeResult, *, node: Node, map_form: str, max_map: int, context: Context) -> ShapeResult:
    return ShapeResult.tensor(cast_map_dtype(node), (1, max_map if map_form == "SPARSE" else context.data_dependent()))
