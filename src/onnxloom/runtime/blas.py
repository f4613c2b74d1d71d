"""Holds NumPy's matrix products to a session's threads. BLAS has one setting for the whole process."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from onnxloom.executable.cores import visible_cores
from onnxloom.executable.plan import NodeLike

# Setting the limit, or silencing NumPy's warnings, takes microseconds that one row through these should not pay.
_WITHOUT_ARITHMETIC = frozenset(
    """CategoryMapper Concat Flatten Gather Identity LabelEncoder OneHotEncoder Reshape Slice Squeeze StringNormalizer
    Tokenizer TokenNumbers Transpose Unsqueeze ZipMap""".split()  # noqa: SIM905
)


def quiet_numpy(nodes: Iterable[NodeLike], threads: int) -> Callable[[], AbstractContextManager[Any]]:
    """The context in which NumPy runs these nodes: with no warnings, and on no more threads."""
    if all(node.op_type in _WITHOUT_ARITHMETIC for node in nodes):
        return nullcontext

    @contextmanager
    def limited() -> Iterator[None]:
        with np.errstate(all="ignore"), blas_limit(threads):
            yield

    return limited if threads < visible_cores() else lambda: np.errstate(all="ignore")


class _Limit:
    """Runs that overlap share the lowest of their limits, and the last to end restores the setting."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._wanted, self._original = threading.Lock(), list[int](), list[int]()

    @contextmanager
    def __call__(self, threads: int) -> Iterator[None]:
        with self._lock:
            if not self._wanted:
                self._original = [library.get_num_threads() or 1 for library in _libraries()]
            self._wanted.append(threads)
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                self._wanted.remove(threads)
                self._apply()

    def _apply(self) -> None:
        for library, original in zip(_libraries(), self._original, strict=True):
            library.set_num_threads(min([original, *self._wanted]))


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


blas_limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=blas_limit.reset)
