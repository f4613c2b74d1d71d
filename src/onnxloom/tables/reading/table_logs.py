"""Folders of Parquet in which a log says which files count: the others hold deleted, replaced or unfinished rows."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from onnxloom.errors import FeedError, quoted, sentence

_DELTA_LOG, _SPARK_LOG = "_delta_log", "_spark_metadata"
# Formats whose logs are not read, and the files by which each is known.
_OTHER_FORMATS = {
    "an Iceberg": "metadata/[v0-9][0-9]*.metadata.json*",
    "a Hudi": ".hoodie/hoodie.properties",
    "a Paimon": "manifest/manifest-list-*",
}
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
# Deletion vectors and mapped columns are refused only where the table makes use of them.
_DELTA_FEATURES = {"timestampNtz", "vacuumProtocolCheck", "variantType", "deletionVectors", "columnMapping"}
_DELTA_READER_VERSION = 3
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException)


class TableLogs:
    """Reads each log once."""

    def __init__(self) -> None:
        self._current: dict[Path, frozenset[Path] | None] = {}

    def is_current(self, path: Path) -> bool:
        """False if the file lies in a table and is no part of it. Raises FeedError if that cannot be told."""
        path = path.parent.resolve() / path.name
        for folder in path.parents:
            if folder not in self._current:
                self._current[folder] = _current_files(folder)
            if (files := self._current[folder]) is not None:
                return path in files
        return True


def _current_files(folder: Path) -> frozenset[Path] | None:
    """None for a folder that is no table."""
    try:
        if (folder / _DELTA_LOG).is_dir():
            return _delta_files(folder)
        if (folder / _SPARK_LOG).is_dir():
            return _streamed_files(folder)
    except _DAMAGE as error:
        kind = "a Delta table" if (folder / _DELTA_LOG).is_dir() else "the output of a Spark stream"
        raise _refusal(folder, f"{kind} whose log is damaged ({sentence(error).rstrip('.')})") from None
    for kind, pattern in _OTHER_FORMATS.items():
        if any(folder.glob(pattern)):
            raise _refusal(folder, f"{kind} table, whose files also hold deleted and replaced rows")
    return None


def _refusal(folder: Path, what: str) -> FeedError:
    return FeedError(
        f"{quoted(folder)} is {what}. Export its rows to plain Parquet, or read it with its own library and pass the "
        "table to `score` or `score_batches`."
    )


def _delta_files(folder: Path) -> frozenset[Path]:
    added: dict[str, dict[str, Any]] = {}
    latest: dict[str, dict[str, Any]] = {"protocol": {}, "metaData": {}}
    for actions in _delta_versions(folder):
        # The actions of a version have no order. One that is both removed and added has a new deletion vector.
        for removal in filter(None, (action.get("remove") for action in actions)):
            added.pop(unquote(removal["path"]), None)
        for action in actions:
            if addition := action.get("add"):
                added[unquote(addition["path"])] = addition
            latest |= {key: action[key] for key in latest if action.get(key)}
    if feature := _unread_feature(latest["protocol"], latest["metaData"], list(added.values())):
        raise _refusal(folder, f"a Delta table with {feature}, which onnxloom does not read")
    for name in added:
        if not (path := folder / name).is_file() or Path(name).is_absolute() or ".." in path.parts:
            raise _refusal(folder, f"a Delta table whose file {quoted(name)} is not in the folder")
    return frozenset(folder / name for name in added)


def _delta_versions(folder: Path) -> Iterator[list[dict[str, Any]]]:
    """The actions of the last whole checkpoint, and then those of each later commit."""
    commits, parts = dict[int, Path](), defaultdict[tuple[int, int], list[Path]](list)
    for path in (folder / _DELTA_LOG).iterdir():
        if match := _COMMIT.fullmatch(path.name):
            commits[int(match[1])] = path
        elif match := _CHECKPOINT.fullmatch(path.name):
            parts[int(match[1]), int(match[2] or 1)].append(path)
    whole = {version: paths for (version, count), paths in parts.items() if len(paths) == count}
    start = max(whole, default=-1)
    for path in whole.get(start, ()):
        with pq.ParquetFile(path) as file:
            yield file.read(["add.path", "add.deletionVector", "protocol", "metaData.configuration"]).to_pylist()
    for version in range(start + 1, max(commits, default=0) + 1):
        if version not in commits:
            raise _refusal(folder, f"a Delta table whose log lacks version {version}")
        yield [json.loads(line) for line in commits[version].read_bytes().splitlines() if line.strip()]


def _unread_feature(protocol: dict[str, Any], metadata: dict[str, Any], files: list[dict[str, Any]]) -> str | None:
    if protocol.get("minReaderVersion", 1) > _DELTA_READER_VERSION:
        return f"reader version {protocol['minReaderVersion']}"
    if unknown := set(protocol.get("readerFeatures") or ()) - _DELTA_FEATURES:
        return f"the feature {quoted(min(unknown))}"
    if dict(metadata.get("configuration") or ()).get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    return "deletion vectors" if any(file.get("deletionVector") for file in files) else None


def _streamed_files(folder: Path) -> frozenset[Path]:
    """Those that Structured Streaming has committed. The log has the paths of the cluster, so names are compared."""
    names = set()
    for log in (folder / _SPARK_LOG).glob("[0-9]*"):
        _version, *entries = log.read_bytes().splitlines()
        names |= {unquote(json.loads(entry)["path"]).rpartition("/")[2] for entry in entries}
    return frozenset(path for path in folder.rglob("*") if path.name in names)
