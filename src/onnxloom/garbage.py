"""Spares the search for reference cycles while imports and compiling make many objects, nearly all of them alive."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 250_000


@contextmanager
def fewer_collections() -> Iterator[None]:
    threshold, *older = gc.get_threshold()
    # The program, or another thread, may have seen to it.
    if not 0 < threshold < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(threshold, *older)
