"""What is compiled when, what is kept, and what is shared."""

import gc
import os
import shutil
import weakref
from unittest.mock import Mock

import numpy as np
import pytest

import onnxloom
from support.models import assert_same, parse, run
from support.native import check_native, kernels_of, normal


def layer(seed=0, width=40):
    return parse("g (float[N, 30] x) => (y, z) { y = MatMul(x, w) z = Tanh(y) }", w=normal(30, width, seed=seed))


FEEDS = {"x": normal(3, 30)}


def run_cached(model):
    return onnxloom.InferenceSession(model, cache=True).run(None, FEEDS)


def forget(compilations):
    """They hold maps of the cache's files, which Windows then neither changes nor removes."""
    compilations.clear()
    gc.collect()


def files(tmp_path, pattern):
    return sorted((tmp_path / "cache").glob(pattern))


def test_no_batch_size_and_no_choice_of_outputs_compiles_anything_new(compilations):
    session = check_native(layer(), *({"x": normal(rows, 30)} for rows in (5, 1, 0, 400, 37)))
    y, z = session.run(None, FEEDS)
    assert_same([session.run([name], FEEDS)[0] for name in "zy"], [z, y], 0, 0)
    assert len(compilations) == 1


def test_an_empty_past_compiles_nothing_new(compilations):
    model = parse(
        """g (float[B, P, 8] past, float[B, S, 8] new) => (present, y) {
            present = Concat <axis = 1> (past, new)
            keys = Transpose <perm = [0, 2, 1]> (present)
            scores = MatMul(new, keys)
            y = Softmax(scores)
        }"""
    )
    check_native(model, *({"past": normal(1, p, 8), "new": normal(1, s, 8)} for p, s in [(0, 6), (6, 1), (7, 1)]))
    assert len(compilations) == 1


def test_a_later_session_loads_what_an_earlier_one_compiled(compilations):
    assert_same(run_cached(layer()), run(layer().SerializeToString(), FEEDS, "compiled"), 0, 0)
    assert len(compilations) == 1
    check_native(layer(seed=1), FEEDS)
    assert len(compilations) == 2


def test_swapped_entries_are_compiled_again(compilations, tmp_path):
    run_cached(layer(0))
    first = files(tmp_path, "*.entry")
    run_cached(layer(1))
    second = [path for path in files(tmp_path, "*.entry") if path not in first]
    for a, b in zip(*(sorted(paths, key=os.path.getsize) for paths in (first, second)), strict=True):
        held = a.read_bytes()
        a.write_bytes(b.read_bytes())
        b.write_bytes(held)
    for seed in range(2):
        check_native(layer(seed), FEEDS)
    assert len(compilations) == 4


@pytest.mark.parametrize("width", [40, 200_000])
def test_a_session_outlives_changes_to_its_file_and_its_cache(compilations, tmp_path, width):
    (path := tmp_path / "m.onnx").write_bytes((model := layer(width=width)).SerializeToString())
    run(path, FEEDS, "compiled")
    session = onnxloom.InferenceSession(path)
    path.write_bytes(b"something else")
    # Windows keeps the files that are mapped.
    shutil.rmtree(tmp_path / "cache", ignore_errors=os.name == "nt")
    assert_same(session.run(None, FEEDS), run(model, FEEDS), 1e-4, 1e-4)


def test_the_cache_keeps_to_its_limit_and_drops_stale_files(compilations, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXLOOM_CACHE_LIMIT_MB", "1")
    (folder := tmp_path / "cache").mkdir()
    stale, fresh, foreign = folder / f".{'a' * 16}.tmp", folder / f".{'b' * 16}.tmp", folder / f"{'c' * 32}.o"
    for path in (stale, fresh, foreign):
        path.touch()
        os.utime(path, None if path is fresh else (0, 0))
    for seed in range(6):
        run_cached(layer(seed, width=2400))
    assert 2**19 < sum(path.stat().st_size for path in folder.iterdir()) <= 2**20
    assert (stale.exists(), fresh.exists(), foreign.exists()) == (False, True, True)
    run_cached(layer(5, width=2400))
    assert len(compilations) == 6


@pytest.mark.parametrize("width", [40, 40_000])
def test_a_sound_file_is_never_replaced(compilations, tmp_path, width):
    """On NFS, another host's map of it would break."""
    run_cached(layer(width=width))
    before = {path: path.stat().st_ino for path in files(tmp_path, "*.blob")}
    for path in files(tmp_path, "*.entry"):
        path.unlink()
    check_native(layer(width=width), FEEDS, cache=True)
    assert len(compilations) == 2
    assert before and {path: path.stat().st_ino for path in files(tmp_path, "*.blob")} == before


@pytest.mark.parametrize("has_links", [True, False])
def test_large_files_are_kept_and_mended(compilations, tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    (path := tmp_path / "m.onnx").write_bytes((model := layer(width=40_000)).SerializeToString())
    for _ in range(2):
        run(path, FEEDS, "compiled")
    assert len(compilations) == 1
    forget(compilations)
    sound = {blob: blob.read_bytes() for blob in files(tmp_path, "*.blob")}
    assert [len(data) > 4 << 20 for data in sound.values()] == [True, True]
    for blob, data in sound.items():
        blob.write_bytes(data[:-64] + b"x" * 64)
    assert_same(run(path, FEEDS, "compiled"), run(model, FEEDS), 1e-4, 1e-4)
    assert all(blob.read_bytes() == data for blob, data in sound.items())
    assert not files(tmp_path, ".*")


def test_a_copy_never_pushes_out_the_weights_that_run(compilations, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXLOOM_CACHE_LIMIT_MB", "8")
    (path := tmp_path / "m.onnx").write_bytes(layer(width=40_000).SerializeToString())
    for _ in range(3):
        run(path, FEEDS, "compiled")
    assert len(compilations) == 1
    forget(compilations)
    assert (len(files(tmp_path, "*.blob")), files(tmp_path, ".*")) == (1, [])


@pytest.mark.skipif(os.name == "nt", reason="Windows removes no open file")
def test_the_folder_may_go_during_a_compilation(compilations, tmp_path, monkeypatch):
    from onnxloom.runtime.cache import NewFile

    write = NewFile.write

    def removing(file, data):
        write(file, data)
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)

    monkeypatch.setattr(NewFile, "write", removing)
    with pytest.warns(RuntimeWarning, match="cannot be written"):
        check_native(layer(width=40_000), FEEDS, cache=True)


def test_an_unwritable_cache_warns_once(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ONNXLOOM_CACHE_DIR", str(tmp_path / "file" / "below"))
    with pytest.warns(RuntimeWarning, match="cannot be written") as caught:
        for seed in range(2):
            check_native(layer(seed), FEEDS, cache=True)
    assert len(caught) == 1


def test_executables_of_one_model_share_their_weights(compilations, tmp_path):
    model = parse("g (float[N, 300] x) => (z) { y = MatMul(x, w) z = Tanh(y) }", w=normal(300, 400))
    session = onnxloom.InferenceSession(model, cache=True)
    for outputs in (None, ["y"]):
        session.run(outputs, {"x": normal(2, 300)})
    assert len(compilations) == 2
    assert 1 <= sum(path.stat().st_size for path in files(tmp_path, "*.blob")) / (4 * 300 * 400) < 1.1


def test_kernels_that_differ_in_a_scalar_share_their_code(compilations):
    names = [f"x{number}" for number in range(40)]
    nodes = " ".join(f"y{name} = Mul({name}, c{name})" for name in names)
    text = f"g ({', '.join(f'float[N] {name}' for name in names)}) => ({', '.join(f'y{name}' for name in names)})"
    model = parse(f"{text} {{ {nodes} }}", **{f"c{name}": np.float32(0.3 + i) for i, name in enumerate(names)})
    check_native(model, dict.fromkeys(names, normal(5)))
    assert len({call.kernel for kernel in kernels_of(compilations[0]) for call in kernel.calls}) == 1


def test_a_dropped_session_frees_its_code(monkeypatch):
    from onnxloom.runtime import compiled

    memories, mapped = [], compiled.mapped

    def watched(image):
        functions = mapped(image)
        memories.append(weakref.ref(functions.owner))
        return functions

    monkeypatch.setattr(compiled, "mapped", watched)
    run(layer(), FEEDS, "compiled")
    gc.collect()
    assert [memory() for memory in memories] == [None]
