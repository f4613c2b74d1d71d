"""What reaches the disk, and who may read it there."""

import os
import pickle
import shutil
import stat

import numpy as np
import onnx
import pytest

import onnxloom
from onnxloom.replace import ReplacingSession
from support.models import assert_same, parse, run
from support.native import normal

FEEDS = {"x": normal(3, 30)}
TABLE = {f"x{number}": column for number, column in enumerate(FEEDS["x"].T)}
on_posix = pytest.mark.skipif(os.name != "posix", reason="it uses the modes and pipes of POSIX")
pytestmark = pytest.mark.usefixtures("compilations")


def layer(width=40):
    return parse(f"g (float[N, 30] x) => (float[N, {width}] y) {{ y = MatMul(x, w) }}", w=normal(30, width))


def classifier():
    return parse(
        """g (float[N, 30] x) => (seq(map(int64, float)) chances) {
            scores = MatMul(x, w)
            p = Softmax(scores)
            chances = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (p)
        }""",
        w=normal(30, 2),
    )


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("width", [40, 40_000])
@pytest.mark.parametrize("form", [onnx.ModelProto.SerializeToString, lambda model: model], ids=["bytes", "proto"])
def test_a_model_in_memory_leaves_nothing_on_the_disk(folder, width, form):
    session = onnxloom.InferenceSession(form(layer(width)))
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert_same(each.run(None, FEEDS), run(layer(width), FEEDS), 1e-4, 1e-4)
        each.get_outputs()
    assert not folder.exists()


@pytest.mark.parametrize(
    "use",
    [
        lambda data: onnxloom.score(data, TABLE),
        lambda data: onnxloom.score(onnxloom.InferenceSession(data), TABLE),
        lambda data: ReplacingSession(data).run(None, FEEDS),
        lambda data: onnxloom.backend.prepare(data).run(FEEDS),
        lambda data: onnxloom.InferenceSession(data).trace(FEEDS),
    ],
    ids=["score", "score a session", "replace_onnxruntime", "backend", "trace"],
)
def test_nor_does_it_through_a_wrapper(folder, use):
    use(classifier().SerializeToString())
    assert not folder.exists()


@pytest.mark.parametrize(("cache", "is_written"), [(None, True), (True, True), (False, False)])
def test_a_path_is_cached_unless_told_not_to(folder, tmp_path, cache, is_written):
    onnx.save(classifier(), tmp_path / "m.onnx")
    session = onnxloom.InferenceSession(tmp_path / "m.onnx", cache=cache)
    pickle.loads(pickle.dumps(session)).run(None, FEEDS)
    assert bool([*folder.glob("*.blob")]) == is_written
    session.run(None, FEEDS)
    onnxloom.score(session, TABLE)
    assert folder.exists() == is_written


def test_a_cache_that_is_not_written_is_still_read(compilations, folder, path):
    onnxloom.InferenceSession(path.read_bytes(), cache=True).run(None, FEEDS)
    for file in folder.iterdir():
        os.utime(file, (1e9, 1e9))
    onnxloom.InferenceSession(path, cache=False).run(None, FEEDS)
    assert (len(compilations), {file.stat().st_mtime for file in folder.iterdir()}) == (1, {1e9})


@pytest.mark.parametrize(("cache", "is_written"), [(None, False), (True, True)])
def test_a_pickle_that_is_opened_away_from_its_file(folder, path, cache, is_written):
    stored = pickle.dumps(onnxloom.InferenceSession(path, cache=cache))
    path.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    pickle.loads(stored).run(None, FEEDS)
    assert bool([*folder.glob("*.blob")]) == is_written


def test_weights_that_the_options_give_stay_off_the_disk(folder, path):
    options = onnxloom.SessionOptions()
    options.add_initializer("w", onnxloom.OrtValue(np.ones((30, 40), np.float32)))
    onnxloom.InferenceSession(path, options).run(None, FEEDS)
    assert not folder.exists()
    options = onnxloom.SessionOptions()
    options.add_free_dimension_override_by_name("N", 3)
    onnxloom.InferenceSession(path, options).run(None, FEEDS)
    assert [*folder.glob("*.blob")]


@on_posix
def test_a_pipe_is_not_a_file_on_the_disk(folder):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(layer().SerializeToString())
        assert_same(run(f"/dev/fd/{reading}", FEEDS, "compiled"), run(layer(), FEEDS), 1e-4, 1e-4)
    assert not folder.exists()


def test_a_folder_is_no_choice(path):
    with pytest.raises(onnxloom.OnnxLoomError, match=r"True, False or None.*ONNXLOOM_CACHE_DIR"):
        onnxloom.InferenceSession(path, cache="folder")


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.fixture
def lax_umask():
    before = os.umask(0)
    yield
    os.umask(before)


@on_posix
@pytest.mark.parametrize(("model_mode", "expected"), [(0o644, 0o644), (0o640, 0o600)])
def test_a_chosen_folder_is_for_those_who_may_read_the_model(folder, path, lax_umask, model_mode, expected):
    path.chmod(model_mode)
    run(path, FEEDS, "compiled")
    assert (modes(folder), modes(*folder.iterdir())) == ({0o755}, {expected})


@on_posix
def test_private_external_data_makes_private_weights(folder, tmp_path, lax_umask):
    onnx.save(layer(40_000), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "w.bin").chmod(0o600)
    run(tmp_path / "m.onnx", FEEDS, "compiled")
    assert modes(*folder.iterdir()) == {0o600}


@on_posix
@pytest.mark.parametrize(("folder_mode", "expected"), [(0o711, 0o644), (0o750, 0o600)])
def test_a_model_in_a_closed_folder_is_private(folder, tmp_path, lax_umask, folder_mode, expected):
    (tmp_path / "home").mkdir(folder_mode)
    (tmp_path / "home" / "models").mkdir()
    onnx.save(layer(), path := tmp_path / "home" / "models" / "m.onnx")
    (link := tmp_path / "link.onnx").symlink_to(path)
    run(link, FEEDS, "compiled")
    assert modes(*folder.iterdir()) == {expected}


@on_posix
def test_a_pickle_keeps_private_weights_private(folder, tmp_path, lax_umask):
    onnx.save(layer(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "w.bin").chmod(0o600)
    pickled = pickle.dumps(onnxloom.InferenceSession(tmp_path / "m.onnx"))
    shutil.rmtree(folder)
    pickle.loads(pickled)
    assert modes(*folder.iterdir()) == {0o600}


@on_posix
def test_a_chosen_folder_may_start_with_a_tilde(folder, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ONNXLOOM_CACHE_DIR", "~/cache")
    run(path, FEEDS, "compiled")
    assert any(folder.iterdir()) and not (tmp_path / "~").exists()


@on_posix
def test_the_default_folder_is_private(folder, path, lax_umask, monkeypatch):
    monkeypatch.delenv("ONNXLOOM_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(folder))
    run(path, FEEDS, "compiled")
    assert modes(folder) == {0o700}
