"""Native code in new processes: the cache, other processors, threads, fork and Ctrl-C."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import onnxloom
from onnxloom.compiler.targets.target import host_target
from support.forests import random_forest
from support.models import parse
from support.native import normal

TESTS = Path(__file__).parent.parent
PRELUDE = f"""
import os, sys, warnings
sys.path.insert(0, {str(TESTS)!r})
warnings.filterwarnings("error", "The compiler failed")
import numpy as np
import onnxloom
from support.forests import random_forest
from support.models import assert_same, parse
from support.native import check_native, normal
"""
LAYER = """
layer = parse("g (float[N, 33] X) => (float[N, 70] Y) { p = MatMul(X, W)\\n Y = Softmax(p) }", W=normal(33, 70))
check_native(layer, {"X": normal(1, 33)}, {"X": normal(29, 33)}, cache=True)
"""
FORESTS = """
for seed in range(6):
    forest = random_forest(seed, dtype=np.float32, size=(5, 30, 0.05) if seed % 2 else (20, 3, 0.1))
    x = forest.rows(150)
    assert_same(check_native(forest.model(), {"X": x[:1]}).run(None, {"X": x}), forest.expected(x), 1e-6, 0)
"""


def command(code):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


def python(code, **environment):
    done = subprocess.run(command(code), env=os.environ | environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_generic_processor_is_right():
    python(LAYER + FORESTS, ONNXLOOM_LEVEL="baseline")


@pytest.mark.skipif(host_target().architecture != "x86_64", reason="AVX2 is an x86 extension")
def test_avx2_is_right():
    python(LAYER + FORESTS, ONNXLOOM_LEVEL="avx2")


def test_a_damaged_cache_is_rebuilt(tmp_path):
    python(LAYER, ONNXLOOM_CACHE_DIR=str(tmp_path))
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert files
    for path, content in files.items():
        path.write_bytes(content[:-10])
    python(LAYER, ONNXLOOM_CACHE_DIR=str(tmp_path))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_imports_stay_light():
    code = """
        heavy = {"llvmlite", "sklearn"}
        model = random_forest(0).model()
        onnxloom.InferenceSession(model, engine="numpy").run(None, {"X": random_forest(0).rows(3)})
        print(sorted(heavy & sys.modules.keys()))
    """
    assert python(code) == "[]"


def models_for_threads():
    layers = "p = MatMul(X, W)\n t = Tanh(p)\n q = MatMul(t, W)\n Y = Softmax(q)"
    shallow, deep = (random_forest(1, size=size, aggregate="SUM") for size in [(6, 20, 0.02), (30, 4, 0.05)])
    return [
        (shallow.model(), np.tile(shallow.rows(500), (101, 1))),
        (deep.model(), np.tile(deep.rows(500), (31, 1))),
        (parse(f"g (float[N, 200] X) => (float[N, 200] Y) {{ {layers} }}", W=normal(200, 200)), normal(1001, 200)),
        # With a fixed size there are no rows to split by, so the threads share each kernel.
        (parse(f"g (float[997, 200] X) => (float[997, 200] Y) {{ {layers} }}", W=normal(200, 200)), normal(997, 200)),
    ]


def test_any_number_of_threads_and_callers_give_the_same_bits():
    for model, x in models_for_threads():
        want = onnxloom.InferenceSession(model, threads=1).run(None, {"X": x})[-1]
        for threads in (2, 5):
            session = onnxloom.InferenceSession(model, threads=threads)
            with ThreadPoolExecutor(3) as callers:
                for results in callers.map(session.run, [None] * 6, [{"X": x}] * 6):
                    np.testing.assert_array_equal(results[-1], want)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform has no fork")
def test_a_session_that_has_used_threads_survives_fork():
    code = """
        model = parse("g (float[N, 99] X) => (float[N, 99] Y) { Y = MatMul(X, W) }", W=normal(99, 99))
        session, feeds = onnxloom.InferenceSession(model, threads=2), {"X": normal(9000, 99)}
        want = session.run(None, feeds)
        if not os.fork():
            assert_same(session.run(None, feeds), want, 0, 0)
            check_native(parse("g (float[N] X) => (float[N] Y) { Y = Abs(X) }"), {"X": normal(3)})
            del session
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(code) == "7"


@pytest.mark.skipif(os.name == "nt", reason="Windows sends Ctrl-C to a whole console")
@pytest.mark.parametrize("engine", ["compiled", "numpy"])
def test_ctrl_c_stops_an_endless_loop(engine):
    code = f"""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = parse('''g (bool go, float X) => (float Y) {{
            Y = Loop <body = b (int64 t, bool c, float s) => (bool d, float r) {{
                d = Identity(c)
                r = Neg(s)
            }}> ("", go, X)
        }}''')
        session = onnxloom.InferenceSession(model, engine={engine!r})
        session.run(None, {{"go": np.array(False), "X": normal()}})
        threading.Timer(0.2, os.kill, [os.getpid(), {int(signal.SIGINT)}]).start()
        try:
            session.run(None, {{"go": np.array(True), "X": normal()}})
        except KeyboardInterrupt:
            print(session.run(None, {{"go": np.array(False), "X": np.ones((), np.float32)}})[0])
    """
    assert python(code) == "1.0"


@pytest.mark.skipif(os.name == "nt", reason="Windows sends Ctrl-C to a whole console")
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_one_huge_kernel(threads):
    # Left alone, the one kernel would take hours.
    code = f"""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        text = "t = Transpose(X) d = Sub(X, t) s = Sin(d) Y = ReduceSum(s, one)"
        model = parse(f"g (float[N, 1] X) => (Y) {{{{ {{text}} }}}}", one=[1])
        session = onnxloom.InferenceSession(model, threads={threads})
        session.run(None, {{"X": normal(5, 1)}})
        threading.Timer(0.2, os.kill, [os.getpid(), {int(signal.SIGINT)}]).start()
        try:
            session.run(None, {{"X": normal(1_000_000, 1)}})
        except KeyboardInterrupt:
            print(session.run(None, {{"X": np.ones((2, 1), np.float32)}})[0].tolist())
    """
    assert python(code) == "[[0.0], [0.0]]"


def test_a_huge_array_between_mappings_does_not_part_code_from_its_constants(tmp_path):
    code = """
        held = []
        for op in ("Erf", "Tanh", "Sigmoid", "Log"):
            held.append(np.empty(3 << 30, np.uint8))
            check_native(parse(f"g (float[N] X) => (Y) {{ Y = {op}(X) }}"), {"X": np.abs(normal(50))})
    """
    python(code, ONNXLOOM_CACHE_DIR=str(tmp_path))


@pytest.mark.skipif(sys.platform != "linux", reason="prctl is Linux's")
def test_where_no_memory_may_become_executable_a_session_warns_and_answers():
    code = """
        import ctypes
        forest = random_forest(0)
        if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):
            sys.exit(print("old kernel"))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            session, x = onnxloom.InferenceSession(forest.model()), forest.rows(5)
            for _ in range(2):
                assert_same(session.run(None, {"X": x}), forest.expected(x))
        print(*(warning.message for warning in caught))
    """
    if (printed := python(code)) == "old kernel":
        pytest.skip("this kernel cannot deny executable memory")
    assert printed == "The graph runs on NumPy, which is slower, because this process may not make memory executable."


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(tmp_path):
    forest = random_forest(0, dtype=np.float32)
    (tmp_path / "m.onnx").write_bytes(forest.model().SerializeToString())
    np.save(tmp_path / "x.npy", forest.rows(7))
    code = """
        import pickle, sys, numpy as np, onnxloom
        session, feeds = onnxloom.InferenceSession("m.onnx"), {"X": np.load("x.npy")}
        answer = session.run(None, feeds)[-1]
        print(sorted({"onnx", "llvmlite", "onnxloom.compiler.lower"} & sys.modules.keys()))
        assert np.array_equal(pickle.loads(pickle.dumps(session)).run(None, feeds)[-1], answer)
        assert session.get_outputs()[-1].name in session.trace(feeds)
    """
    options = {"cwd": tmp_path, "env": os.environ | {"ONNXLOOM_CACHE_DIR": str(tmp_path / "cache")}, "text": True}
    cold, warm = (subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], **options) for _ in range(2))
    assert ("onnx" in cold, warm) == (True, "[]\n")
