"""show, trace, profile, compare, precision, extract and optimize on the command line."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnxloom
from onnxloom.cli.main import build_app
from support.cases import CASES
from support.inspection import loop_feeds, looping, scaled_tree
from support.models import parse

COMMANDS = ("show", "trace", "profile", "compare", "precision", "extract", "optimize")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x, answers = scaled_tree()
    onnx.save(model, "tree.onnx")
    np.savetxt("rows.csv", x, delimiter=",", header=",".join("abcdefghij"), comments="")
    np.save("answers.npy", answers)
    onnx.save(looping(), "loop.onnx")
    np.savez("loop.npz", **loop_feeds(9, start=4.5))


def invoke(line, *more, status=0):
    result = CliRunner().invoke(build_app(), [*line.split(), *map(str, more)])
    assert result.exit_code == status, result.output
    return result


def report(line, *more, status=0):
    return json.loads(invoke(line, *more, "--json", status=status).stdout)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name):
    assert f"  onnxloom {name} model.onnx" in invoke(f"{name} --help").stdout


def test_show():
    assert len(invoke("show tree.onnx").stdout.splitlines()) < 24
    assert report("show tree.onnx")["file_bytes"] == Path("tree.onnx").stat().st_size
    assert invoke("show tree.onnx --graph").stdout == onnxloom.to_text("tree.onnx") + "\n"
    assert invoke("show tree.onnx --tree 0").stdout.startswith("if ")
    for name, start in (("a.html", "<!doctype"), ("a.dot", "digraph"), ("a.txt", "# opsets")):
        assert invoke("show tree.onnx -o", name).stdout == ""
        assert Path(name).read_text(encoding="utf-8").startswith(start)
    invoke("show tree.onnx -o a.docx", status=2)


def test_a_written_script_runs_on_a_file():
    invoke("show tree.onnx -o model.py")
    done = subprocess.run([sys.executable, "model.py", "rows.csv"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("'variable' float32[142,1]: min ")


def test_trace():
    data = report("trace loop.onnx loop.npz --name t --iterations 2 --html trace.html")
    assert [value["key"] for value in data["values"]] == ["loop[0]/t", "loop[1]/t"]
    assert data["first_nan"]["value"]["node"] == "sqrt"
    assert "first NaN" in Path("trace.html").read_text(encoding="utf-8")


def test_trace_prints_the_values_before_a_failure():
    onnx.save(parse("g (float[N] x, int64 n) => (float y) { before = Neg(x) y = Gather(before, n) }"), "bad.onnx")
    result = invoke("trace bad.onnx loop.npz", status=1)
    assert "before" in result.stdout and "Gather node" in result.stderr


def test_profile():
    data = report("profile tree.onnx rows.csv --engine numpy --chrome-trace timeline.json")
    assert {node["operator"] for node in data["nodes"]} == {"Scaler", "TreeEnsembleRegressor"}
    assert len(json.loads(Path("timeline.json").read_text())["traceEvents"]) == 2


def test_compare_exits_as_ci_needs():
    assert report("compare tree.onnx rows.csv")["ok"]
    onnx.save(looping("Add"), "wrong.onnx")
    assert report("compare loop.onnx loop.npz --other wrong.onnx", status=1)["first_difference"]["node"] == "step"
    folder = CASES / "exports/tree_strings_zipmap"
    data = folder / "test_data_set_0"
    assert report("compare", folder / "model.onnx", data, "--expected", data)["compared"] == 2


def test_precision_names_the_rows_that_compare_finds():
    np.savetxt("answers.csv", np.load("answers.npy"), header="prediction", comments="")
    np.savez("answers.npz", variable=np.load("answers.npy"))
    rows = report("precision tree.onnx rows.csv --html report.html")["rows"]
    for name in ("answers.npy", "answers.csv", "answers.npz"):
        wrong = report("compare tree.onnx rows.csv --expected", name, status=1)["first_difference"]["rows"]
        assert len(wrong) > 0 and set(wrong) <= set(rows)
    assert f"rounding decides {len(rows)} rows" in Path("report.html").read_text(encoding="utf-8")
    invoke("precision tree.onnx rows.csv --strict", status=1)


def test_extract_and_optimize():
    invoke("extract tree.onnx --outputs variable1 -o front.onnx")
    assert onnxloom.show("front.onnx").operators == {"Scaler": 1}
    invoke("optimize front.onnx --float64 -o wide.onnx")
    assert onnxloom.show("wide.onnx").outputs["variable1"].startswith("float64")


def test_a_failure_leaves_earlier_files_whole(monkeypatch):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "no value 'nothing'" in invoke("extract tree.onnx --outputs nothing -o loop.onnx", status=1).stderr
    invoke("extract tree.onnx --outputs variable1 -o tree.onnx", status=2)
    invoke("trace tree.onnx rows.csv --html tree.onnx", status=2)

    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert "No space left" in invoke("optimize tree.onnx -o loop.onnx", status=1).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "line",
    [
        "trace loop.onnx loop.npz --html loop.npz",
        "trace tree.onnx *.csv --html rows.csv",
        "trace tree.onnx . --html rows.csv",
        "precision tree.onnx rows.csv --html link.csv",
        "profile tree.onnx rows.csv --chrome-trace rows.csv",
        "profile tree.onnx rows.csv --chrome-trace tree.onnx",
        "profile tree.onnx rows.csv --chrome-trace answers.npy --html ./answers.npy",
        "compare tree.onnx rows.csv --expected answers.npy --html answers.npy",
        "compare tree.onnx rows.csv --other loop.onnx --html loop.onnx",
        "show tree.onnx -o model.txt",
        "shapes tree.onnx -o tree.onnx",
        "optimize tree.onnx -o tree.onnx",
        "optimize parted.onnx -o weights.bin",
        "run tree.onnx rows.csv -o model.csv",
        "run tree.onnx rows.csv -o rows.csv",
        "run tree.onnx rows.csv --rejects model.csv -o scores.csv",
        "explain tree.onnx rows.csv --background rows.csv --html model.txt",
        "train parted.onnx rows.csv --target j --epochs 1 --engine numpy -o weights.bin",
    ],
)
def test_no_output_replaces_an_input(line):
    for link, target in (("link.csv", "rows.csv"), ("model.txt", "tree.onnx"), ("model.csv", "tree.onnx")):
        Path(link).symlink_to(target)
    parted = parse("g (float[N,9] x) => (float[N,1] y) { y = MatMul(x, w) }", w=np.ones((9, 1), np.float32))
    onnx.save(parted, "parted.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = CliRunner().invoke(build_app(), line.split())
    assert result.exit_code and ("would replace" in result.stderr or "same file" in result.stderr), result.output
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_earlier_report_is_replaced():
    for _ in range(2):
        invoke("compare tree.onnx rows.csv --engines numpy --expected answers.npy --html report.html", status=1)
    assert "first difference" in Path("report.html").read_text(encoding="utf-8")
