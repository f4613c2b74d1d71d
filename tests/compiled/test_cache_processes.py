"""Processes that share a cache, forks during a load, and copies of onnxloom that are not folders."""

import os
import subprocess
import sys
import textwrap
import threading
import zipfile
from pathlib import Path

import onnx
import pytest

import onnxloom
from onnxloom.runtime import file_lock, release
from support.models import parse
from support.native import normal

with_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform has no fork")
# Says when it is about to compile, and goes on when it is told to.
WORKER = """
    import sys, numpy as np, onnxloom
    from onnxloom.runtime import file_lock, store

    built, lock_at_once = store.Store._built, file_lock._lock_at_once

    def building(*arguments):
        print("compiling", flush=True)
        input()
        return built(*arguments)

    def locking(descriptor):
        try:
            lock_at_once(descriptor)
        except OSError:
            file_lock._lock_at_once = lock_at_once
            print("waiting", flush=True)
            raise

    store.Store._built, file_lock._lock_at_once = building, locking
    print(onnxloom.InferenceSession("m.onnx").run(None, {"x": np.ones(1, np.float32)})[0][0])
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    onnx.save(parse("g (float[N] x) => (y) { y = Neg(x) }"), tmp_path / "m.onnx")
    monkeypatch.setenv("ONNXLOOM_CACHE_DIR", str(tmp_path / "cache"))
    started = []

    def start(code):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(
            subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], cwd=tmp_path, text=True, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize(("dies", "expected"), [(False, ["-1.0"]), (True, ["compiling", "-1.0"])])
def test_workers_compile_once_and_outlive_the_one_that_does(start, tmp_path, dies, expected):
    first = start(WORKER)
    assert first.stdout.readline() == "compiling\n"
    second = start(WORKER)
    assert second.stdout.readline() == "waiting\n"
    if dies:
        first.kill()
    else:
        assert first.communicate("\n", 100)[0] == "-1.0\n"
    assert second.communicate("\n", 100)[0].split() == expected
    assert not [*(tmp_path / "cache").glob("*.lock")]


def test_a_stuck_holder_is_not_waited_for_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(file_lock, "_MOST_WAITING_SECONDS", 0.05)
    with file_lock.file_lock(path := tmp_path / "lock"):
        with file_lock.file_lock(path):
            pass
        assert path.exists()
    assert not path.exists()


def test_a_lock_that_cannot_be_made_is_done_without(tmp_path):
    with file_lock.file_lock(tmp_path / "absent" / "lock"):
        assert not [*tmp_path.iterdir()]


def test_threads_that_need_the_graph_parse_it_once(compilations, tmp_path, monkeypatch):
    from onnxloom.runtime import model

    onnx.save(parse("g (float[N] x) => (y) { y = Neg(x) }"), tmp_path / "m.onnx")
    onnxloom.InferenceSession(tmp_path / "m.onnx")
    session, parsed, prepare = onnxloom.InferenceSession(tmp_path / "m.onnx"), [], model.prepare_model
    monkeypatch.setattr(model, "prepare_model", lambda *given: parsed.append(given) or prepare(*given))
    threads = [threading.Thread(target=session.trace, args=({"x": normal(2)},)) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert len(parsed) == 1


@with_fork
def test_a_fork_at_any_moment_of_another_threads_first_answer(start):
    """Each fork comes while that thread imports a module that a child needs too."""
    code = """
        import os, signal, sys, threading, time, numpy as np, onnxloom

        import logging

        moments = {"onnxloom.runtime.source", "onnx.helper", "onnxloom.compiler.pipeline"}
        now = threading.Semaphore(0)

        def answer():
            session = onnxloom.InferenceSession("m.onnx", cache=False)
            return session.run(None, {"x": np.ones(1, np.float32)})[0][0]

        def importing(event, arguments):
            if event == "import" and arguments[0] in moments and threading.current_thread() is loader:
                moments.remove(arguments[0])
                now.release()
                time.sleep(0.1)
                # A fork that held the lock of logging while it waited would stop this.
                logging.getLogger("a library")

        loader = threading.Thread(target=answer)
        sys.addaudithook(importing)
        loader.start()
        for _ in range(3):
            now.acquire()
            if not os.fork():
                signal.alarm(60)
                os._exit(int(answer() != -1))
        print([os.wait()[1] for _ in range(3)])
    """
    assert start(code).communicate(timeout=200)[0] == "[0, 0, 0]\n"


@with_fork
def test_a_fork_while_another_thread_works_out_a_cached_property(start):
    code = """
        import os, signal, threading
        from onnxloom.graph.model import Graph

        inside = threading.Event()

        class Endless:
            def __iter__(self):
                inside.set()
                threading.Event().wait()

        threading.Thread(target=lambda: Graph((), Endless(), ()).input_names, daemon=True).start()
        inside.wait()
        if not os.fork():
            signal.alarm(20)
            os._exit(len(Graph((), (), ()).input_names))
        print(os.wait()[1])
    """
    assert start(code).communicate(timeout=100)[0] == "0\n"


def test_releases_in_zip_files_differ(tmp_path):
    package, code = Path(onnxloom.__file__).parent, "from onnxloom.runtime.release import release; print(release())"
    keys = []
    for number, text in enumerate(("one", "two", "one")):
        with zipfile.ZipFile(path := tmp_path / f"{number}.zip", "w") as archive:
            for name in ("version.py", "runtime/release.py"):
                archive.write(package / name, f"onnxloom/{name}")
            for name in ("__init__.py", "runtime/__init__.py"):
                archive.writestr(zipfile.ZipInfo(f"onnxloom/{name}"), f"# {text}")
        keys.append(subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(path)}))
    assert keys[0] == keys[2] != keys[1]


def test_frozen_programs_and_versions_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(release, "__file__", str(tmp_path / "onnxloom" / "runtime" / "release.pyc"))
    monkeypatch.setattr(sys, "executable", str(program := tmp_path / "program"))
    keys = set()
    for content, version in ((b"one", "1"), (b"two", "1"), (b"two", "2")):
        program.write_bytes(content)
        monkeypatch.setattr(release, "__version__", version)
        keys.add(release.release.__wrapped__())
    assert len(keys) == 3
