"""Dask, on a cluster of two worker processes on loopback."""

import os
import subprocess
import time
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, WorkerPlugin
from typer.testing import CliRunner

import onnxloom
from onnxloom.cli.main import build_app
from support.cases import CASES
from support.tables import COMMAND, digits_model, saved

pytestmark = pytest.mark.long

PARTS, ROWS = 12, 1200
FRAME = pd.DataFrame({"id": np.arange(ROWS), "a": 0.0, "b": 0.0, "c": np.arange(ROWS)})
WANT = FRAME[["id"]].assign(y=np.arange(ROWS, dtype=np.float32))


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50, "memory_limit": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def job(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    dd.from_pandas(FRAME, PARTS).to_parquet(tmp_path / "data", write_index=False)
    options = ["--keep", "id", "--columns", "a,b,c", "--engine", "numpy", "--scheduler", client.scheduler.address]
    return ["run", str(saved(digits_model(), tmp_path)), "data", *options]


def invoke(*arguments):
    return CliRunner().invoke(build_app(), arguments)


def test_a_dask_frame_is_scored_lazily():
    calls = []
    frame = dd.from_pandas(FRAME, 3).map_partitions(lambda part: calls.append(1) or part, meta=FRAME[:0])
    result = onnxloom.score(digits_model(), frame, keep=["id"])
    assert isinstance(result, dd.DataFrame) and result.dtypes.equals(WANT.dtypes) and not calls
    pd.testing.assert_frame_equal(result.compute(scheduler="threads"), WANT)
    with pytest.raises(onnxloom.FeedError, match="takes 3 columns"):
        onnxloom.score(digits_model(), frame)


@pytest.mark.parametrize("out", ["scores", "scores.parquet"])
def test_a_cluster_gathers_the_rejects(job, out):
    FRAME[:3].assign(a=["1", "oops", "?"]).to_parquet("data/part.99.parquet")
    with pytest.warns(UserWarning, match="Rejected 1 of 1,203 rows"):
        assert invoke(*job, "-o", out, "--rejects", "bad.csv", "--na", "?").exit_code == 0
    np.testing.assert_array_equal(pd.read_parquet(out)["y"], [*WANT["y"], 100, np.nan])
    assert pd.read_csv("bad.csv")[["rejected_row", "id", "a"]].to_numpy().tolist() == [[2, 1, "oops"]]


def test_the_model_travels_once_and_each_worker_opens_one_session(client):
    def count_sessions():
        session_class, made = onnxloom.InferenceSession, []
        restore = session_class.__setstate__
        session_class.made, session_class.__setstate__ = made, lambda *both: made.append(1) or restore(*both)

    client.run(count_sessions)
    columns = {"age": 40.0, "income": np.arange(60.0) * 1e3, "visits": 1, "city": "Lyon", "plan": "pro", "spare": 0}
    frame, model = pd.DataFrame(columns), CASES / "exports" / "columns_onehot_logreg" / "model.onnx"
    session = onnxloom.InferenceSession(model, engine="numpy")
    result = onnxloom.score(session, dd.from_pandas(frame, PARTS))
    assert sum("onnxloom-model" in str(key) for key in result.optimize().dask) == 1
    pd.testing.assert_frame_equal(result.compute(), onnxloom.score(session, frame))
    assert max(client.run(lambda: len(onnxloom.InferenceSession.made)).values()) == 1


@pytest.mark.parametrize("out", ["scores", "scores.parquet"])
def test_a_worker_killed_mid_job_loses_and_doubles_no_row(client, job, tmp_path, out):
    class Stall(WorkerPlugin):
        """The first worker to reach its third task stops there, holding results, and gives its process id."""

        started = 0

        def __init__(self, note):
            self.note = note

        def transition(self, key, start, finish, **_):
            self.started += finish == "executing" and "score_task" in str(key)
            if self.started == 3:
                try:
                    self.note.symlink_to(str(os.getpid()))
                except FileExistsError:
                    return
                time.sleep(60)

    note = tmp_path / "victim"
    client.wait_for_workers(2)
    client.register_plugin(Stall(note), name="stall")
    with subprocess.Popen([*COMMAND, *job, "-o", out], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not note.is_symlink():
            time.sleep(0.01)
        assert process.poll() is None and not Path(out).exists()
        os.kill(int(note.readlink().name), 9)
        message = process.communicate(timeout=120)[1]
    client.wait_for_workers(2)
    client.unregister_worker_plugin("stall")
    # Dask says so if the worker died while the command was fetching a result from it.
    assert process.returncode == 0 and all("rescheduling" in line for line in message.splitlines()), message
    pd.testing.assert_frame_equal(pd.read_parquet(out), WANT)


def test_a_bad_cell_on_a_worker_leaves_the_earlier_folder(job):
    assert invoke(*job, "-o", "scores").exit_code == 0
    FRAME[:2].assign(c=["1", "oops"]).to_parquet("data/part.99.parquet")
    done = invoke(*job, "-o", "scores")
    assert done.exit_code == 1 and done.stderr.endswith("row 2, column 'c': 'oops' is not a number.\n")
    pd.testing.assert_frame_equal(pd.read_parquet("scores"), WANT)
    assert sorted(path.name for path in Path().iterdir()) == ["data", "model.onnx", "scores"]


def test_a_folder_of_other_files_is_never_replaced(job):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("kept")
    done = invoke(*job, "-o", "mine")
    assert done.exit_code == 1 and "holds other files" in done.stderr
    assert Path("mine/notes.txt").read_text() == "kept"
