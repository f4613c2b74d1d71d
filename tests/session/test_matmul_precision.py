"""`matmul_precision` reaches the code from every place that takes it."""

import json
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnxloom
from onnxloom.cli.main import build_app
from onnxloom.compiler.targets.target import host_target
from support.models import parse
from support.native import normal

pytestmark = pytest.mark.skipif(host_target().abilities.int16_dot_product is None, reason='"high" stays float32 here')
FEEDS = {"x": normal(5, 64)}


@pytest.fixture
def path(tmp_path):
    model = parse("g (float[N, 64] x) => (float[N, 48] y) { y = MatMul(x, w) }", w=normal(64, 48))
    onnx.save(model, tmp_path / "layer.onnx")
    np.savez(tmp_path / "feeds.npz", **FEEDS)
    return tmp_path / "layer.onnx"


def answer(session):
    return session.run(None, FEEDS)[0]


def command(*words):
    return CliRunner().invoke(build_app(), [*map(str, words), "--matmul-precision", "high"])


def test_the_cache_and_pickles_keep_the_precisions_apart(path, compilations):
    plain, high = (onnxloom.InferenceSession(path, matmul_precision=name) for name in ("highest", "high"))
    assert not np.array_equal(answer(plain), answer(high))
    for session in (plain, high):
        assert np.array_equal(answer(pickle.loads(pickle.dumps(session))), answer(session))
    assert np.array_equal(answer(onnxloom.InferenceSession(path)), answer(plain))


@pytest.mark.parametrize("precision", ["medium", None, 16])
def test_an_unknown_precision_is_refused(path, tmp_path, precision):
    for call in (onnxloom.InferenceSession, lambda model, **options: onnxloom.compile(model, tmp_path, **options)):
        with pytest.raises(onnxloom.OnnxLoomError, match="'highest' or 'high'"):
            call(path, matmul_precision=precision)


def test_compare_shows_the_error(path):
    report = onnxloom.compare(path, FEEDS, engines=("compiled", "compiled"), matmul_precision="high")
    assert 60 < report.compared[0].snr_db < 100
    with pytest.raises(onnxloom.OnnxLoomError, match="first side"):
        onnxloom.compare(path, FEEDS, engines=("numpy", "compiled"), matmul_precision="high")
    result = command("compare", path, path.with_name("feeds.npz"), "--engines", "compiled,numpy", "--rtol", "0.01")
    assert result.exit_code == 0
    assert "e-05 in 'y'" in result.output


def test_bench_shows_the_error_and_the_gain(path):
    arguments = "bench", path, path.with_name("feeds.npz"), "--seconds", "0"
    report = json.loads(command(*arguments, "--json").output)
    assert 1e-5 < report["errors"]["y"] < 1e-3
    assert all(timing["gain"] > 0 and timing["highest"] > 0 for timing in report["timings"])
    assert "at highest" in command(*arguments).output


def test_a_replaced_onnxruntime_and_a_wheel_take_it(path, tmp_path):
    result = command("compile", path, "-o", tmp_path / "dist", "--target", "native")
    script = f"""
import sys, zipfile, numpy, onnxloom
onnxloom.replace_onnxruntime(matmul_precision="high")
onnxloom.replace_onnxruntime()
import onnxruntime
zipfile.ZipFile({result.output.strip()!r}).extractall("site")
sys.path.append("site")
import layer
sessions = onnxruntime.InferenceSession("layer.onnx"), layer.InferenceSession()
numpy.save("got.npy", [session.run(None, dict(numpy.load("feeds.npz")))[0] for session in sessions])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (np.load(tmp_path / "got.npy") == answer(onnxloom.InferenceSession(path, matmul_precision="high"))).all()
