"""`onnxloom run`: in this process where that shows as much, and as a process of its own for pipes and signals."""

import gzip
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import onnxloom
from onnxloom.cli.main import build_app
from support.cases import CASES, data_sets
from support.tables import COMMAND, csv_rows, digits_model, echo_model, onnxloom_command, saved

EXAMPLES = Path(__file__).parents[2] / "examples"
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and pseudo-terminals")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(digits_model(), tmp_path)
    Path("data.csv").write_text("id,a,b,c\n007,1,2,3\nNA,4,5,6\n")


def run(*arguments, status=0):
    result = CliRunner().invoke(build_app(), ["run", *map(str, arguments), "--engine", "numpy"])
    assert result.exit_code == status, result.stderr
    return result.stdout_bytes.decode() if status == 0 else result.stderr


def write_many(rows, last=""):
    Path("many.csv").write_text("id,a,b,c\n" + "".join(f"{row},0,0,{row}\n" for row in range(rows)) + last)


def start(*arguments, **streams):
    return subprocess.Popen([*COMMAND, "run", "model.onnx", *arguments, "--keep=id", "--engine=numpy"], **streams)


def test_the_demo_prints_what_score_gives():
    done = onnxloom_command("run", EXAMPLES / "wine.onnx", EXAMPLES / "wine.csv", "--keep", "id")
    assert (done.returncode, done.stderr) == (0, "")
    want = onnxloom.score(EXAMPLES / "wine.onnx", pd.read_csv(EXAMPLES / "wine.csv"), keep=["id"])
    header, *rows = csv_rows(done.stdout)
    pd.testing.assert_frame_equal(pd.DataFrame(rows, columns=header).astype(want.dtypes), want)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("out.csv", lambda path: path.read_text()),
        ("out.tsv", lambda path: path.read_text().replace(",", "?").replace("\t", ",")),
        ("out.csv.gz", lambda path: gzip.decompress(path.read_bytes()).decode()),
        ("out.parquet", lambda path: pd.read_parquet(path).to_csv(index=False, float_format="%g")),
    ],
)
def test_each_output_format(name, read):
    assert run("model.onnx", "data.csv", "--keep", "id", "-o", name) == ""
    assert read(Path(name)) == "id,y\n007,123\nNA,456\n"


@pytest.mark.parametrize("threads", [1, 3])
def test_many_batches_keep_their_order(threads):
    write_many(150_000)
    run("model.onnx", "many.csv", "--keep", "id", "-o", "out.parquet", "--threads", threads, "--batch-rows", 5000)
    result = pq.read_table("out.parquet")
    np.testing.assert_array_equal([result["id"].cast(pa.int64()), result["y"]], [np.arange(150_000)] * 2)


def test_parquet_keeps_its_types_across_a_glob():
    kept = {"day": pa.array([0], pa.date32()), "tags": [["x", "y"]], "kind": pa.array(["k"]).dictionary_encode()}
    for number in (1, 2):
        pq.write_table(pa.table({**kept, "a": [number], "b": [0], "c": [0]}), f"in{number}.parquet")
    run("model.onnx", "in*.parquet", "--keep", "day,tags", "--keep", "kind", "-o", "out.parquet")
    assert pq.read_table("out.parquet", columns=list(kept))[:1].equals(pa.table(kept))
    rows = csv_rows(run("model.onnx", "in1.parquet", "in2.parquet", "--keep", "day,tags,kind"))
    assert rows[1:] == [["1970-01-01", '["x", "y"]', "k", y] for y in ("100", "200")]


def test_a_table_with_no_rows_gives_a_header():
    Path("none.csv").write_text("id,a,b,c\n")
    assert run("model.onnx", "none.csv", "--keep", "id") == "id,y\n"


def test_text_is_quoted_and_formulas_are_escaped(tmp_path):
    texts = ['say "hi", twice', "two\r\nlines", "", " é ", "=1+1", "@cell", "-5"]
    pq.write_table(pa.table({"=a,b": texts}), "text.parquet")
    model = saved(echo_model(X="STRING"), tmp_path, "echo.onnx")
    rows = csv_rows(run(model, "text.parquet", "--keep", '"=a,b"', "--columns", '"=a,b"', "--no-escape-formulas"))
    assert rows == [["=a,b", "out_0"], *([text, text] for text in texts)]
    escaped = csv_rows(run(model, "text.parquet", "--prefix", "+"))
    assert escaped == [[text] for text in ("'+out_0", *texts[:4], "'=1+1", "'@cell", "-5")]


def test_no_csv_gets_a_formula_and_numbers_stay():
    formulas = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\t=1", " =1", "\uff1d1", "-2+3"]
    numbers = ["-5", "+1.5", "-1,5", "-.5", "-1e-3", "-1 234,5", "-5%", "-inf", "a=b"]
    table = pd.DataFrame({"=id": [*formulas, *numbers, "=bad"], "a": -1, "b": 0, "c": 0}).astype(str)
    table.iloc[-1, 1] = "=A1"
    table.to_csv("data.csv", index=False)
    want = [["'=id", "y"], *([f"'{text}", "-100"] for text in formulas), *([text, "-100"] for text in numbers)]
    with pytest.warns(UserWarning, match="Rejected 1 of"):
        assert csv_rows(run("model.onnx", "data.csv", "--keep", "=id", "--rejects", "bad.csv")) == want
        run("model.onnx", "data.csv", "--keep", "=id", "--rejects", "bad.parquet", "-o", "out.parquet")
    assert [row[3:5] for row in csv_rows(Path("bad.csv").read_text())] == [["'=id", "a"], ["'=bad", "'=A1"]]
    assert pq.read_table("out.parquet")["=id"].to_pylist() == formulas + numbers


@posix
@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.npz"])
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_replaced_result_keeps_its_mode(name, mode):
    Path(name).touch()
    Path(name).chmod(mode)
    run("model.onnx", "data.csv", "--columns=a,b,c", "-o", name)
    assert Path(name).stat().st_size and Path(name).stat().st_mode & 0o777 == mode


@posix
def test_a_replaced_folder_of_parts_keeps_its_modes():
    Path("out").mkdir()
    run("model.onnx", "data.csv", "--columns=a,b,c", "-o", "out")
    modes = {Path("out"): 0o750, Path("out/scores-000000.parquet"): 0o640}
    for path, mode in modes.items():
        path.chmod(mode)
    run("model.onnx", "data.csv", "--columns=a,b,c", "-o", "out")
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes


@pytest.mark.parametrize(
    ("times", "unit", "from_spark"),
    [
        (["9999-12-31T23:59:59.999999", "1000-01-01", "NaT"], "us", True),
        (["9999-12-31", "2020-01-01", "NaT"], "us", False),
        (["2020-01-01T00:00:00.123456789", "1960-01-01T00:00:00.000000001", "NaT"], "ns", False),
    ],
)
def test_a_kept_int96_timestamp_stays(times, unit, from_spark):
    table = pa.table({"until": np.array(times, f"datetime64[{unit}]"), **dict.fromkeys("abc", (0, 0, 0))})
    with pq.ParquetWriter("in.pq", table.schema, use_deprecated_int96_timestamps=True, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"org.apache.spark.version" if from_spark else "other": "4.0.0"})
    run("model.onnx", "in.pq", "--keep=until", "--columns=a,b,c", "-o", "out.parquet")
    assert pq.read_table("out.parquet")["until"].equals(table["until"])


def test_arrays_in_and_out():
    np.save("x.npy", np.float64([[1, 2, 3], [4, 5, 6]]))
    assert run("model.onnx", "x.npy") == "y\n123\n456\n"
    run("model.onnx", "x.npy", "-o", "y.npy")
    run("model.onnx", "data.csv", "--columns", "a,b,c", "-o", "y.npz")
    with np.load("y.npz") as archive:
        assert np.load("y.npy").tolist() == archive["y"].tolist() == [[123], [456]]


def test_a_data_set_folder():
    case = CASES / "exports" / "tree_strings_zipmap"
    labels, maps = data_sets(case)[0][1]
    header, *rows = csv_rows(run(case / "model.onnx", case / "test_data_set_0"))
    assert header == ["output_label", *(f"output_probability_{label}" for label in maps[0])]
    assert [row[0] for row in rows] == labels.tolist()
    run(case / "model.onnx", case / "test_data_set_0", "-o", "out.npz")
    with np.load("out.npz") as archive:
        assert archive["output_label"].tolist() == labels.tolist()


def test_outputs_that_are_no_table_are_printed_as_arrays(tmp_path):
    np.save("x.npy", np.ones((1, 2, 2)))
    assert run(saved(echo_model(x=("FLOAT", 2, 2)), tmp_path), "x.npy").startswith("out_0: float32[1,2,2]\n")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("missing.onnx data.csv", "missing.onnx"),
        ("model.onnx missing.csv", "No file is named 'missing.csv'"),
        ("model.onnx data.csv", "takes 3 columns"),
        ("model.onnx data.csv --keep id -o data.csv", "would replace the data"),
        ("model.onnx data.csv --keep id -o nowhere/out.csv", "Cannot write 'nowhere/out.csv'"),
        ("model.onnx data.csv --keep id -o out.xlsx", "Cannot tell what to write"),
        ("model.onnx data.csv --keep id --outputs z", "no value 'z'"),
        ("model.onnx data.csv --keep id --scheduler unused", "scores Parquet files"),
    ],
)
def test_a_refusal_is_one_line(arguments, said):
    (line,) = run(*arguments.split(), status=1).splitlines()
    assert line.startswith("onnxloom: ") and said in line


def test_wrong_usage_exits_with_2_and_help_has_an_example():
    assert "Missing argument" in run("model.onnx", status=2)
    assert "onnxloom run model.onnx data.csv" in run("--help")


@pytest.mark.parametrize(
    "words",
    [
        "run model.onnx data.csv --decimal x",
        "trace model.onnx data.csv --encoding rot13",
        "train model.onnx data.csv --target c -o out.onnx --separator ab",
        "compare model.onnx data.csv --engines numpy,gpu",
        "compare model.onnx data.csv --other model.onnx --expected data.csv",
        "extract model.onnx -o out.onnx",
    ],
)
def test_options_that_suit_no_file_are_wrong_usage(words):
    result = CliRunner().invoke(build_app(), words.split())
    assert (result.exit_code, "Invalid value" in result.stderr) == (2, True)


def test_the_separator_may_be_named():
    Path("tabs.csv").write_text(Path("data.csv").read_text().replace(",", "\t"))
    assert run("model.onnx", "tabs.csv", "--keep=id", "--separator=tab") == run("model.onnx", "data.csv", "--keep=id")


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "onnxloom.tables.spread.cluster", raising=False)
    assert "pip install 'onnxloom[dask]'" in run("model.onnx", "data.csv", "--scheduler", "unused", status=1)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_late_failure_leaves_the_earlier_result(name):
    write_many(150_000, last="x,0,0,oops\n")
    Path(name).write_text("earlier")
    before = set(Path().iterdir())
    done = onnxloom_command("run", "model.onnx", "many.csv", "--keep", "id", "-o", name, "--engine", "numpy")
    assert done.returncode == 1
    assert done.stderr == "onnxloom: In 'many.csv', row 150001 (line 150002), column 'c': 'oops' is not a number.\n"
    assert (Path(name).read_text(), set(Path().iterdir())) == ("earlier", before)


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_the_earlier_result(name):
    write_many(50_000)
    Path("out.csv").write_text("earlier")
    number = getattr(signal, name)
    # A test runner in the background ignores SIGINT, and so would its children.
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with start(*["many.csv"] * 1000, "-o", "out.csv", stderr=subprocess.PIPE, text=True, **restore) as process:
        while process.poll() is None and not any(path.stat().st_size for path in Path().glob(".out.csv*")):
            time.sleep(0.01)
        process.send_signal(number)
        message = process.communicate(timeout=60)[1]
    assert Path("out.csv").read_text() == "earlier"
    if name != "SIGKILL":
        assert (process.returncode, message) == (128 + number, "onnxloom: Interrupted.\n")
        assert not list(Path().glob(".out.csv*"))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_closed_pipe_ends_quietly(encoding):
    write_many(300_000)
    with start("many.csv", "--encoding", encoding, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"id,y\n"
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_message():
    with Path("/dev/full").open("w") as full, start("data.csv", stdout=full, stderr=subprocess.PIPE) as process:
        assert (process.wait(60), process.stderr.read()) == (1, b"onnxloom: No space left on device.\n")


def on_a_terminal(*arguments):
    import pty

    ours, theirs = pty.openpty()
    with start(*arguments, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as screen, pytest.raises((OSError, EOFError)):
            while chunk := screen.read(4096):
                shown += chunk
            raise EOFError
    return shown.decode()


@posix
def test_a_terminal_shows_progress_and_cannot_be_driven_by_the_data():
    Path("data.csv").write_text("id,a,b,c\n\x1b[2J,1,2,3\nx,4,5,6\n")
    shown = on_a_terminal("data.csv", "-o", "out.csv")
    assert "100%" in shown and "2 rows" in shown
    assert on_a_terminal("data.csv", "--columns=a,b,c").splitlines() == ["id,y", "\ufffd[2J,123", "x,456"]
