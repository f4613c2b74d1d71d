"""A model's files are the user's, who may rewrite, cut or remove them under a session."""

import gc
import os
import pickle
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxloom
from onnxloom.cli import overwrites
from onnxloom.graph import load, mapped, wire
from onnxloom.training.weights import list_weights
from support.models import assert_same, parse, run

SMALL, LARGE = 64, 1100
DESCRIPTORS = Path("/proc/self/fd")
CUTS_MAPPED_FILES = pytest.mark.skipif(sys.platform == "win32", reason="Windows lets no one change a mapped file")
CHANGES = {
    "rewritten": lambda path: path.write_bytes(np.full(path.stat().st_size // 4, 2, np.float32).tobytes()),
    "cut": lambda path: path.write_bytes(b""),
    "removed": lambda path: path.unlink(),
}


def saved(folder, size):
    """A product that gives `size` for ones, its data file, and those feeds."""
    model = parse(f"g (float[N, {size}] x) => (y) {{ y = MatMul(x, w) }}", w=np.ones((size, size), np.float32))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w.bin")
    return folder / "m.onnx", folder / "w.bin", {"x": np.ones((1, size), np.float32)}


def answer(session, feeds):
    return session.run(None, feeds)[0][0, 0]


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("options", [{}, {"cache": False}, {"engine": "numpy"}], ids=str)
def test_a_change_before_the_first_run_reaches_neither_session_nor_cache(compilations, tmp_path, size, change, options):
    path, data, feeds = saved(tmp_path, size)
    original, session = data.read_bytes(), onnxloom.InferenceSession(path, **options)
    CHANGES[change](data)
    assert answer(session, feeds) == size
    data.write_bytes(original)
    assert answer(onnxloom.InferenceSession(path), feeds) == size


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("change", CHANGES)
def test_a_warm_session_parses_the_data_that_it_was_made_with(compilations, tmp_path, size, change):
    path, data, feeds = saved(tmp_path, size)
    run(path, feeds, "compiled")
    session = onnxloom.InferenceSession(path)
    CHANGES[change](data)
    assert answer(session, feeds) == size
    assert len(compilations) == 1
    assert answer(pickle.loads(pickle.dumps(session)), feeds) == size


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_later_session_has_the_new_data(compilations, tmp_path, size):
    path, data, feeds = saved(tmp_path, size)
    original, answers = data.read_bytes(), []
    for change in (lambda _: None, CHANGES["rewritten"], lambda path: path.write_bytes(original)):
        change(data)
        answers.append(answer(onnxloom.InferenceSession(path), feeds))
    assert (answers, len(compilations)) == ([size, 2 * size, size], 2)


@pytest.mark.parametrize("change", CHANGES)
def test_with_no_copy_left_a_changed_file_is_an_error(compilations, tmp_path, monkeypatch, change):
    monkeypatch.setenv("ONNXLOOM_CACHE_LIMIT_MB", "8")
    path, data, feeds = saved(tmp_path, LARGE)
    run(path, feeds, "compiled")
    original, session = data.read_bytes(), onnxloom.InferenceSession(path)
    CHANGES[change](data)
    assert answer(session, feeds) == LARGE
    with pytest.raises(onnxloom.ModelError, match="has changed or gone since it was loaded"):
        session.trace(feeds)
    data.write_bytes(original)
    assert session.trace(feeds)["y"][0, 0] == LARGE


def test_a_file_that_was_missing_is_found_later(compilations, tmp_path):
    model = parse("g (float[300] x) => (y) { y = Sum(x, a, b) }", **dict.fromkeys("ab", np.ones(300, np.float32)))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    shutil.move(tmp_path / "b", tmp_path / "away")
    with pytest.raises(onnxloom.ModelError, match=r"initializer 'b'.* is missing"):
        onnxloom.InferenceSession(path)
    shutil.move(tmp_path / "away", tmp_path / "b")
    assert run(path, {"x": np.ones(300, np.float32)}, "compiled")[0][0] == 3


def test_data_of_attributes_and_branches_is_held_too(compilations, tmp_path):
    model = parse("""g (bool c) => (y) { y = If (c) <
        then_branch = t () => (a) { a = Constant <value = float[1] {0}> () },
        else_branch = e () => (b) { b = Constant <value = float[1] {0}> () }> }""")
    for value, branch in enumerate(model.graph.node[0].attribute, 5):
        branch.g.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.full(300, value, np.float32)))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", convert_attribute=True)
    session = onnxloom.InferenceSession(tmp_path / "m.onnx")
    CHANGES["rewritten"](tmp_path / "w.bin")
    assert [session.run(None, {"c": np.array(c)})[0][0] for c in (True, False)] == [5, 6]


def test_a_change_during_the_load_is_an_error(tmp_path):
    path, data, _ = saved(tmp_path, SMALL)
    file = mapped.external_file(path, data.name)
    os.utime(data, (0, 0))
    with pytest.raises(onnxloom.ModelError, match="changed while it was being read"):
        file[:8]
    CHANGES["cut"](data)
    with pytest.raises(onnxloom.ModelError, match="changed while it was being read"):
        next(file.pieces())


def saved_with_a_shape(folder):
    """Its large data file also holds a shape, which is read."""
    weights = {"w": np.ones((LARGE, LARGE), np.float32), "s": np.array([-1, 2])}
    model = parse(f"g (float[N, {LARGE}] x) => (y) {{ p = MatMul(x, w) y = Reshape(p, s) }}", **weights)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    return folder / "m.onnx", folder / "w.bin"


@CUTS_MAPPED_FILES
@pytest.mark.parametrize("name", ["infer_shapes", "list_weights", "show", "to_dot", "to_text", "to_html", "stage"])
def test_a_cut_during_a_look_is_harmless_or_an_error(tmp_path, monkeypatch, name):
    others = {"stage": partial(onnxloom.to_text, stage="graph"), "list_weights": list_weights}
    look = others.get(name) or getattr(onnxloom, name)
    path, data = saved_with_a_shape(tmp_path)
    expected, read_model = str(look(path)), load.read_model

    def read_and_cut(*arguments):
        model = read_model(*arguments)
        CHANGES["cut"](data)
        return model

    monkeypatch.setattr(load, "read_model", read_and_cut)
    if name in ("to_text", "to_html"):
        with pytest.raises(onnxloom.ModelError, match="has changed since it was loaded"):
            look(path)
    else:
        assert str(look(path)) == expected


@CUTS_MAPPED_FILES
@pytest.mark.parametrize("change", CHANGES)
def test_shapes_annotate_no_other_weights(tmp_path, change):
    path, data = saved_with_a_shape(tmp_path)
    os.utime(data, (0, 0))
    shapes = onnxloom.infer_shapes(path)
    CHANGES[change](data)
    assert shapes.resolve({"N": 2})["y"].shape == (LARGE, 2)
    if change == "removed":
        assert (onnx.numpy_helper.to_array(shapes.annotate().graph.initializer[0]) == 1).all()
        return
    for annotate in (shapes.annotate, partial(shapes.save_annotated, tmp_path / "new.onnx")):
        with pytest.raises(onnxloom.ModelError, match="has changed since it was loaded"):
            annotate()


@CUTS_MAPPED_FILES
def test_shapes_read_no_indices_that_are_gone(tmp_path):
    model = parse("g (float[N] x) => (y) { y = Gather(x, i) }", i=np.arange(600_000))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    loaded = load.load_model(tmp_path / "m.onnx", mapper=mapped.Skimmed)
    assert onnxloom.infer_shapes(loaded)["y"].shape == (600_000,)
    CHANGES["cut"](tmp_path / "w.bin")
    with pytest.raises(onnxloom.OnnxLoomError, match="has changed since it was loaded"):
        onnxloom.infer_shapes(loaded)


def test_no_place_for_a_temporary_copy_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(onnxloom.ModelError, match=r"Cannot copy .*w\.bin.* to the temporary folder"):
        list_weights(saved(tmp_path, LARGE)[0])


def test_a_model_that_is_cut_while_it_is_parsed_is_an_error(tmp_path, monkeypatch):
    onnx.save(onnx.load(saved(tmp_path, LARGE)[0]), path := tmp_path / "whole.onnx")
    fields = wire._fields
    monkeypatch.setattr(wire, "_fields", lambda *arguments: (CHANGES["cut"](path), fields(*arguments))[1])
    with pytest.raises(onnxloom.ModelError, match="changed while it was being read"):
        load.load_model(path)


@pytest.mark.skipif(not DESCRIPTORS.is_dir(), reason="it counts descriptors as Linux lists them")
def test_a_file_for_each_tensor_takes_few_descriptors(compilations, tmp_path, monkeypatch, engine):
    weights = {f"w{i}": np.full(257 + i % 2, i, np.float32) for i in range(100)}
    nodes = " ".join(f"y{name} = Neg({name})" for name in weights)
    model = parse(f"g () => ({', '.join(f'y{name}' for name in weights)}) {{ {nodes} }}", **weights)
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    gc.collect()
    before = len([*DESCRIPTORS.iterdir()])
    session = onnxloom.InferenceSession(path, engine=engine)
    assert_same(session.run(None, {}), [-weight for weight in weights.values()])
    assert len([*DESCRIPTORS.iterdir()]) - before < 5
    monkeypatch.setattr(mapped, "SMALLEST_MAPPED", 1024)
    files = mapped.files_beside(path, mapped.spooled)
    assert sum(isinstance(files(name), np.ndarray) for name in weights) == 64


def test_the_command_finds_the_weights_to_spare_across_pieces(tmp_path, monkeypatch):
    path, data, _ = saved(tmp_path, SMALL)
    monkeypatch.setattr(overwrites, "_PIECE_BYTES", 3)
    assert overwrites._external_data(path) == {data}
