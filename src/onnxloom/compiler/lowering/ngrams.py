"""TfIdfVectorizer on integers."""

from collections.abc import Sequence

import numpy as np

from onnxloom.compiler.formulas import literal
from onnxloom.compiler.llvm.values import FLOAT32, INT64
from onnxloom.compiler.loops.packing import constant_buffer
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, lowering, pointwise, validating
from onnxloom.compiler.lowering.scatter import scatter_elements
from onnxloom.compiler.routines.ngrams import counting_kernel, hashed, trie_edges
from onnxloom.graph.model import Node
from onnxloom.kernels.text_ngrams import ngram_columns, ngram_weights, pool_grams
from onnxloom.limits import check_tensor_size
from onnxloom.opset.ml_attributes import read_list
from onnxloom.values import Tensor


@lowering("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Operand, *, node: Node, mode: str, min_gram_length: int, max_gram_length: int, max_skip_count: int
) -> Operand:
    builder = x.builder
    expect(x.rank in (1, 2), "its input is neither a vector nor a matrix")
    expect(not builder.hidden_axes(x), "it is inside a loop that runs all at once")
    with validating():
        columns = ngram_columns(node)
        pool = read_list(node, "pool_int64s", INT64)
        expect(x.dtype.kind == "i" and pool.size, "its tokens are not integers")
        tables = pool_grams(node, pool, range(min_gram_length, max_gram_length + 1))
        (width,) = check_tensor_size([int(columns.max()) + 1], FLOAT32)
        factors = None if mode == "TF" else ngram_weights(node, mode)
    if not tables:
        return builder.formula((*x.shape[:-1], width), lambda _: literal(0, FLOAT32))
    if np.unique(columns).size == columns.size:
        return _weighted_counts(x, tables, columns, width, factors, mode, max_skip_count)
    # N-grams that share a column may differ in weight, so each is counted in one of its own first.
    own = _weighted_counts(x, tables, np.arange(columns.size), columns.size, factors, mode, max_skip_count)
    zeros = builder.formula((*x.shape[:-1], width), lambda _: literal(0, FLOAT32))
    places = builder.constant(columns).view(own.shape, lambda at: at)
    return scatter_elements(zeros, places, own, axis=-1, reduction="add")


def _weighted_counts(
    x: Operand,
    tables: Sequence[tuple[Tensor, int]],
    columns: Tensor,
    width: int,
    factors: Tensor | None,
    mode: str,
    max_skip_count: int,
) -> Operand:
    builder = x.builder
    longest = tables[-1][0].shape[1]
    source = builder.dense(x if x.dtype == INT64 else x.map(lambda v: v.cast(INT64)))
    counts = builder.new_buffer(FLOAT32, (*x.shape[:-1], width))
    starts, edges = hashed(trie_edges(tables, columns))
    sizes = (
        x.shape[0] if x.rank == 2 else 1,
        x.shape[-1],
        width,
        max_skip_count if longest > 1 else 0,
        starts.size - 2,
    )
    arguments = (*sizes, source, counts, constant_buffer(starts), constant_buffer(edges))
    work = width // 16 + 20 * longest * x.shape[-1]
    builder.call("ngrams", counting_kernel(builder.target), arguments, (counts,), work)
    if factors is None:
        return builder.whole(counts)
    weights = np.zeros(width, FLOAT32)
    weights[columns] = factors
    return pointwise(
        lambda count, weight: (count > 0).select(weight if mode == "IDF" else weight * count, 0),
        builder.whole(counts),
        builder.constant(weights),
    )
