"""Folders in which a log says which files count."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from onnxloom import FeedError
from onnxloom.graph.load import load_model
from onnxloom.tables.read import read_feeds
from support.tables import echo_model

INPUTS = load_model(echo_model(a="INT64")).graph.inputs
FILES = {"old.parquet": 1, "new one.parquet": 2, "day=1/old.parquet": 3, "day=1/new.parquet": 4, "unfinished.pq": 5}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in FILES.items():
        pq.write_table(pa.table({"a": [value]}), made(name))


def made(name):
    (path := Path("table", name)).parent.mkdir(parents=True, exist_ok=True)
    return path


def commit(version, *actions):
    made(f"_delta_log/{version:020}.json").write_text("".join(json.dumps(action) + "\n" for action in actions))


def add(path, **more):
    return {"add": {"path": path, **more}}


def remove(path):
    return {"remove": {"path": path}}


def read(data="table"):
    return sorted(read_feeds(INPUTS, data)["a"].ravel().tolist())


def test_a_delta_table_gives_its_current_rows_however_it_is_named():
    commit(0, {"protocol": {"minReaderVersion": 1}}, add("old.parquet"), add("day=1/old.parquet"))
    commit(1, add("new%20one.parquet"), remove("old.parquet"))
    commit(2, remove("day=1/old.parquet"), add("day=1/new.parquet"))
    assert read() == read(".") == read("table/**/*.parquet") == [2, 4]
    assert read("table/day=1") == [4]
    with pytest.warns(UserWarning, match="Left out .*old.parquet"):
        assert read(["table/old.parquet", "table/new one.parquet"]) == [2]
    assert read("table/old.parquet") == [1]
    with pytest.raises(FeedError, match=r"no file of .* is part of it"):
        read("table/old*")


def test_a_delta_log_starts_at_its_last_whole_checkpoint():
    rows = [
        {"add": {"path": "old.parquet"}, "protocol": None, "metaData": None},
        {"add": {"path": "day=1/new.parquet"}},
        {"protocol": {"minReaderVersion": 1}},
    ]
    pq.write_table(pa.Table.from_pylist(rows), made(f"_delta_log/{10:020}.checkpoint.parquet"))
    made(f"_delta_log/{11:020}.checkpoint.{1:010}.{2:010}.parquet").touch()
    assert read() == [1, 4]
    commit(11, remove("old.parquet"), add("new%20one.parquet"))
    assert read() == [2, 4]


@pytest.mark.parametrize(
    ("version", "actions", "said"),
    [
        (1, [add("old.parquet", deletionVector={"cardinality": 1}), remove("old.parquet")], "deletion vectors"),
        (1, [{"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}], "column mapping"),
        (1, [{"protocol": {"minReaderVersion": 3, "readerFeatures": ["v2Checkpoint"]}}], "'v2Checkpoint'"),
        (1, [{"protocol": {"minReaderVersion": 4}}], "reader version 4"),
        (1, [add("lost.parquet")], "'lost.parquet' is not in the folder"),
        (1, ["text"], "log is damaged"),
        (2, [], "lacks version 1"),
    ],
)
def test_a_delta_table_that_cannot_be_read_rightly_is_refused(version, actions, said):
    commit(0, add("old.parquet"))
    commit(version, *actions)
    with pytest.raises(FeedError, match=f"Delta table .*{said}"):
        read()


@pytest.mark.parametrize(
    ("marker", "kind"),
    [
        ("metadata/v2.metadata.json", "Iceberg"),
        ("metadata/00001-5f2f.gz.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("manifest/manifest-list-5f2f-0", "Paimon"),
    ],
)
def test_other_table_formats_are_refused(marker, kind):
    made(marker).touch()
    for data in ("table", "table/day=1", "table/*.parquet"):
        with pytest.raises(FeedError, match=f"{kind} table"):
            read(data)


def test_only_what_spark_has_committed_is_read():
    pq.write_table(pa.table({"a": [6]}), made("_temporary/0/part.parquet"))
    assert read("table/**/*.parquet") == [1, 2, 3, 4]
    entry = json.dumps({"path": "file:///elsewhere/new%20one.parquet", "action": "add"})
    made("_spark_metadata/0").write_text(f"v1\n{entry}")
    assert read() == [2]
