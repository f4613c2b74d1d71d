"""Operators on strings and tokens."""

from onnxloom.dims import minimum
from onnxloom.graph.model import MICROSOFT, PRIVATE, Node
from onnxloom.kernels.text_ngrams import ngram_columns
from onnxloom.opset.ml_attributes import FLOAT32, INT64
from onnxloom.shapes.context import Context
from onnxloom.shapes.elementwise import broadcast_together
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import STRING


def _check_vector_or_matrix(x: ShapeResult) -> None:
    if x.rank not in (1, 2):
        raise ValueError("it takes a vector or a matrix")


def _in_pieces(x: ShapeResult, context: Context, most: int | None = None) -> ShapeResult:
    """Strings with a new last axis, as long as the most pieces that any of them has."""
    return ShapeResult.tensor(STRING, None if x.shape is None else (*x.dims, context.data_dependent(0, most)))


@rule("StringNormalizer")
def string_normalizer(x: ShapeResult, *, node: Node, context: Context) -> ShapeResult:
    _check_vector_or_matrix(x)
    *rows, count = x.dims
    if "stopwords" in node.attributes and len(node.attributes["stopwords"].value):
        count = context.data_dependent(minimum(count, 1), count)
    return ShapeResult.tensor(STRING, (*(context.equal(size, 1) for size in rows), count))


@rule("StringConcat")
def string_concat(x: ShapeResult, y: ShapeResult, *, context: Context) -> ShapeResult:
    return broadcast_together(STRING, (x, y), context)


@rule("StringSplit")
def string_split(x: ShapeResult, *, context: Context, maxsplit: int = -1) -> tuple[ShapeResult, ShapeResult]:
    return _in_pieces(x, context, maxsplit + 1 if maxsplit >= 0 else None), x.astype(INT64)


@rule("RegexFullMatch")
def regex_full_match(x: ShapeResult) -> ShapeResult:
    return x.astype(bool)


@rule("Tokenizer", domain=MICROSOFT)
def tokenizer(x: ShapeResult, *, context: Context) -> ShapeResult:
    return _in_pieces(x, context)


@rule("TokenNumbers", domain=PRIVATE)
def token_numbers(x: ShapeResult, *, context: Context) -> ShapeResult:
    if x.rank == 0:
        raise ValueError("it takes rows of strings")
    rows = context.data_dependent(0, None) if x.shape is None else x.dims[0]
    return ShapeResult.tensor(INT64, (rows, context.data_dependent(1, None)))


@rule("TfIdfVectorizer")
def tf_idf_vectorizer(x: ShapeResult, *, node: Node) -> ShapeResult:
    _check_vector_or_matrix(x)
    return ShapeResult.tensor(FLOAT32, (*x.dims[:-1], int(ngram_columns(node).max()) + 1))
