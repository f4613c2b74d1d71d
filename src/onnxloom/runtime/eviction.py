"""Holds the cache folder to its limit."""

import contextlib
import os
import re
import time
from pathlib import Path

from onnxloom.errors import OnnxLoomError, quoted

DEFAULT_LIMIT_MB = 8192
# Each file counts for at least this share of the limit, which bounds their number and so the time of a sweep.
_MOST_FILES = 8192
_STALE_SECONDS = 3600
# The folder may be one that holds other things.
_KEPT = re.compile(r"[0-9a-f]{64}\.(entry|blob)")
_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.tmp|\.[0-9a-f]{64}\.lock")

# For each folder, what this process may still write to it before it sweeps again.
_allowances: dict[Path, int] = {}


def limit_bytes() -> int:
    text = os.environ.get("ONNXLOOM_CACHE_LIMIT_MB") or str(DEFAULT_LIMIT_MB)
    if not text.strip().isdecimal():
        raise OnnxLoomError(f"ONNXLOOM_CACHE_LIMIT_MB must be a whole number of megabytes, not {quoted(text)}.")
    return int(text) << 20


def note_written(folder: Path, size: int) -> None:
    limit = limit_bytes()
    _allowances[folder] = _allowances.get(folder, 0) - max(size, limit // _MOST_FILES)
    if _allowances[folder] < 0:
        with contextlib.suppress(OSError):
            _allowances[folder] = _sweep(folder, limit)


def _sweep(folder: Path, limit: int) -> int:
    """Removes stale files, and the least recently used if there are too many. Gives the room to use until the next."""
    files, now = list[tuple[float, int, Path]](), time.time()
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if _KEPT.fullmatch(path.name):
                status = path.stat()
                files.append((status.st_mtime, max(status.st_size, limit // _MOST_FILES), path))
            elif _TEMPORARY.fullmatch(path.name) and path.stat().st_mtime < now - _STALE_SECONDS:
                path.unlink()
    total = sum(size for _, size, _ in files)
    # A full cache is cut by a little more than it must be, so that not every write needs a sweep.
    for _, size, path in sorted(files)[:-1] if total > limit else ():
        if total > limit - limit // 16:
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)
                total -= size
    return min(limit - total, limit // 16)
