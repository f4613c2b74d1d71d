"""Calls a function in a new process, so that its peak memory is its own."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    result: Any
    megabytes: float


def _measured(function: Callable[..., Any], *arguments: Any) -> Outcome:
    result = function(*arguments)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return Outcome(result, int(peak.split()[1]) / 1024)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Outcome:
    """The process imports the function's module, so that should import each contender only when it is used."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *arguments).result()
