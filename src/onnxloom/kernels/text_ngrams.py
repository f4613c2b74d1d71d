"""TfIdfVectorizer."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from onnxloom.graph.model import Node
from onnxloom.kernels.ml.encoders import KeyIndex
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.limits import check_tensor_size
from onnxloom.opset.ml_attributes import FLOAT32, INT64, check_lengths, read_choice, read_keys, read_list
from onnxloom.values import Tensor

# One short text takes less time in plain Python than the array operations take to start.
_FEW_TOKENS = 200


class _Grams:
    """The pool's n-grams of one length, as a trie with a sorted array for each level. Tokens are below `radix`."""

    def __init__(self, grams: Tensor, first: int, radix: int) -> None:
        self.length, self._radix = grams.shape[1], radix
        self._grams, self._first, self._levels = grams, first, []
        prefix = np.zeros(len(grams), INT64)
        for column in grams.T:
            level, prefix = np.unique(prefix * radix + column, return_inverse=True)
            self._levels.append(level)
        self._pool_index = np.empty(len(grams), INT64)
        self._pool_index[prefix] = first + np.arange(len(grams))

    def find(self, tokens: Tensor, rows: Tensor, columns: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        """The row and the pool index of each n-gram that starts at one of (`rows`, `columns`)."""
        fits = columns < tokens.shape[1] - (self.length - 1) * stride
        rows, columns = rows[fits], columns[fits]
        prefix = np.zeros(rows.size, INT64)
        for level in self._levels:
            keys = prefix * self._radix + tokens[rows, columns]
            prefix = np.searchsorted(level, keys)
            found = level.take(prefix, mode="clip") == keys
            rows, columns, prefix = rows[found], columns[found] + stride, prefix[found]
        return rows, self._pool_index[prefix]

    @cached_property
    def _by_tokens(self) -> dict[tuple[int, ...], int]:
        return {tuple(gram): number for number, gram in enumerate(self._grams.tolist(), self._first)}

    def find_in_one(self, tokens: list[int], stride: int) -> Iterator[int | None]:
        """The pool index of each n-gram of one row, or None."""
        shifted = [tokens[place * stride :] for place in range(self.length)]
        return map(self._by_tokens.get, zip(*shifted, strict=False))


def ngram_columns(node: Node) -> Tensor:
    """The output column of each n-gram in the pool."""
    columns = read_list(node, "ngram_indexes", INT64)
    if not columns.size or columns.min() < 0:
        raise ValueError("ngram_indexes is empty or holds a negative index")
    return columns


def pool_grams(node: Node, pool: Tensor, lengths: range) -> list[tuple[Tensor, int]]:
    """For each of `lengths` that has any, the n-grams as a matrix and the pool index of the first."""
    tables, total = [], 0
    for length, (start, stop) in enumerate(pairwise([*read_list(node, "ngram_counts", INT64).tolist(), pool.size]), 1):
        if not 0 <= start <= stop <= pool.size or (stop - start) % length:
            raise ValueError(f"ngram_counts does not divide the pool into whole {length}-grams")
        if stop > start and length in lengths:
            tables.append((pool[start:stop].reshape(-1, length), total))
        total += (stop - start) // length
    check_lengths(ngram_indexes=ngram_columns(node), **{"the pool": range(total)})
    return tables


def ngram_weights(node: Node, mode: str) -> Tensor:
    columns, weights = ngram_columns(node), read_list(node, "weights", FLOAT32)
    if mode == "TF" or not weights.size:
        return np.ones(columns.size, FLOAT32)
    check_lengths(ngram_indexes=columns, weights=weights)
    return weights


@kernel_factory("TfIdfVectorizer")
def tf_idf_vectorizer(*, node: Node, min_gram_length: int, max_gram_length: int, max_skip_count: int) -> Kernel:
    if not 0 < min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ValueError("it needs 0 < min_gram_length <= max_gram_length, and max_skip_count >= 0")
    mode, columns = read_choice(node, "mode", ("TF", "IDF", "TFIDF")), ngram_columns(node)
    index = KeyIndex(pool := read_keys(node, "pool_strings", "pool_int64s"))
    by_length = pool_grams(node, index.find(pool), range(min_gram_length, max_gram_length + 1))
    tables = [_Grams(grams, first, pool.size + 1) for grams, first in by_length]
    weights, width = ngram_weights(node, mode), int(columns.max()) + 1

    def strides(table: _Grams, length: int) -> range:
        return range(1, 2 if table.length == 1 else min(max_skip_count + 1, length) + 1)

    def run_on_one(x: Tensor) -> Tensor:
        tokens, counts = index.find(x).tolist(), Counter[int | None]()
        for table in tables:
            for stride in strides(table, x.size):
                counts.update(table.find_in_one(tokens, stride))
        result = np.zeros(check_tensor_size([width], FLOAT32), FLOAT32)
        for gram, count in counts.items():
            if gram is not None:
                result[columns[gram]] += weights[gram] * (1 if mode == "IDF" else count)
        return result.reshape(*x.shape[:-1], width)

    def run(x: Tensor) -> Tensor:
        if x.ndim not in (1, 2):
            raise ValueError("it takes a vector or a matrix of tokens")
        if 0 < x.size == x.shape[-1] <= _FEW_TOKENS:
            return run_on_one(x)
        tokens = np.atleast_2d(index.find(x).reshape(x.shape))
        starts = np.nonzero(tokens != index.miss)
        hits = [np.empty(0, INT64)]
        for table in tables:
            for stride in strides(table, tokens.shape[1]):
                rows, grams = table.find(tokens, starts[0], starts[1], stride)
                hits.append(rows * columns.size + grams)
        distinct, counts = np.unique(np.concatenate(hits), return_counts=True)
        rows, grams = np.divmod(distinct, columns.size)
        result = np.zeros(check_tensor_size((len(tokens), width), FLOAT32), FLOAT32)
        np.add.at(result, (rows, columns[grams]), weights[grams] * (1 if mode == "IDF" else counts.astype(FLOAT32)))
        return result.reshape(*x.shape[:-1], width)

    return run
