"""Counts n-grams. The pool is a trie whose edges stand in one hash table."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from onnxloom.compiler.llvm.values import FLOAT32, INT64, Value
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target
from onnxloom.values import Tensor

# An edge leads from a prefix by a token to a longer prefix, which has a column if it is an n-gram of the pool.
_PREFIX, _TOKEN, _LONGER, _COLUMN, _EDGE_WORDS = range(5)
_ROOT, _NONE = 0, -1
_MIXER = 0x4F1BBCDCBFA53E0B
_LANES = 16


def trie_edges(tables: Sequence[tuple[Tensor, int]], columns: Tensor) -> Tensor:
    """`tables` are in order of length. Of equal n-grams the last counts."""
    prefixes = [np.full(len(grams), _ROOT) for grams, _ in tables]
    levels = []
    n_prefixes = 1
    for depth in range(tables[-1][0].shape[1]):
        tokens, ranks = np.unique(np.concatenate([grams[:, depth] for grams, _ in tables]), return_inverse=True)
        pairs, places = np.unique(np.concatenate(prefixes) * tokens.size + ranks, return_inverse=True)
        longer = n_prefixes + np.arange(pairs.size)
        level = np.column_stack([pairs // tokens.size, tokens[pairs % tokens.size], longer, np.full_like(pairs, _NONE)])
        prefixes = np.split(longer[places], np.cumsum([part.size for part in prefixes[:-1]], dtype=INT64))
        grams, first_column = tables[0]
        if grams.shape[1] == depth + 1:
            level[places[: len(grams)], _COLUMN] = columns[first_column : first_column + len(grams)]
            tables = tables[1:]
            prefixes = prefixes[1:]
        levels.append(level)
        n_prefixes += len(level)
    return np.concatenate(levels)


def hashed(edges: Tensor) -> tuple[Tensor, Tensor]:
    """Where each bucket starts, and the edges in the order of their buckets."""
    mask = (2 << len(edges).bit_length()) - 1
    buckets = (((edges[:, _PREFIX] * _MIXER + edges[:, _TOKEN]) * _MIXER) >> 32) & mask
    order = np.argsort(buckets)
    return np.searchsorted(buckets[order], np.arange(mask + 2)), edges[order]


@cache
def counting_kernel(target: Target) -> Code:
    writer = new_kernel(target)
    rows, length, width, skips, mask, *addresses = (argument(writer, position) for position in range(9))
    tokens, counts, starts, edges = map(writer.pointer, addresses)

    def follow(prefix: Value, token: Value) -> tuple[Value, Value]:
        """The longer prefix and its column."""
        bucket = ((prefix * _MIXER + token) * _MIXER).binary("shr", 32) & mask
        longer, column = (writer.variable(writer.integer(_NONE)) for _ in range(2))
        with writer.loop(writer.load(starts, INT64, bucket), writer.load(starts, INT64, bucket + 1)) as number:
            edge = [writer.load(edges, INT64, number * _EDGE_WORDS + word) for word in range(_EDGE_WORDS)]
            fits = edge[_PREFIX].binary("eq", prefix) & edge[_TOKEN].binary("eq", token)
            longer.set(fits.select(edge[_LONGER], longer.get()))
            column.set(fits.select(edge[_COLUMN], column.get()))
        return longer.get(), column.get()

    def count(own: Value, column: Value) -> None:
        with writer.when(column > _NONE):
            writer.store(writer.load(own, FLOAT32, column) + 1, own, column)

    with writer.loop(0, rows) as row:
        text = writer.element(tokens, INT64, length * row)
        own = writer.element(counts, FLOAT32, width * row)
        whole = width - width.binary("rem", _LANES)
        for start, stop, lanes in ((writer.integer(0), whole, _LANES), (whole, width, 1)):
            with writer.loop(start, stop, lanes) as index:
                writer.store(writer.constant(0, FLOAT32).splat(lanes), own, index)
        with writer.loop(0, length) as first:
            head, column = follow(writer.integer(_ROOT), writer.load(text, INT64, first))
            count(own, column)
            with writer.when(head > _NONE), writer.loop(0, skips.intrinsic("smin", length - first) + 1) as skip:
                prefix = writer.variable(head)
                place = writer.variable(writer.integer(first) + skip + 1)
                with writer.while_(lambda: (prefix.get() > _NONE) & (place.get() < length)):
                    longer, column = follow(prefix.get(), writer.load(text, INT64, place.get()))
                    count(own, column)
                    prefix.set(longer)
                    place.set(place.get() + skip + 1)
    writer.ret(GO_ON)
    return writer.compile()
