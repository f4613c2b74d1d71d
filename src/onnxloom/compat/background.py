"""The threads behind `run_async`."""

import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeAlias

from onnxloom.executable.cores import available_cores
from onnxloom.values import Value

# It gets the results, the user's data, and the text of an error or "".
Callback: TypeAlias = Callable[[list[Value], Any, str], None]


def run_in_background(run: Callable[[], list[Value]], callback: Callback, user_data: Any) -> None:
    claim = threading.Lock()

    def job() -> None:
        if not claim.acquire(blocking=False):
            return
        try:
            results, failure = run(), ""
        except Exception as error:
            results, failure = [], str(error) or type(error).__name__
        try:
            callback(results, user_data, failure)
        except Exception:  # No one holds the future, so it would go unseen.
            traceback.print_exc()

    try:
        _pool(os.getpid()).submit(job)
    except RuntimeError:
        # No thread could start. The job stays queued, so whichever thread comes to it first claims it.
        job()


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(available_cores(), "onnxloom-async")
