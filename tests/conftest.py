import os
import signal
from pathlib import Path

import pytest

# Set before NumPy loads. The test runner's workers and the processes that tests start inherit both.
os.environ["ONNXLOOM_CACHE_DIR"] = str(Path(__file__).parents[1] / ".compiled_cache")
os.environ["ONNXLOOM_VALIDATE"] = "1"
# There is a worker for each core already.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# A job in the background starts with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.fixture(params=["compiled", "numpy"])
def engine(request):
    return request.param


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """The executables that the test compiles, with a cache of its own in `tmp_path / "cache"`."""
    from onnxloom.compiler import pipeline

    made, run_stages = [], pipeline.run_stages
    monkeypatch.setenv("ONNXLOOM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(pipeline, "run_stages", lambda *given: made.append(run_stages(*given)) or made[-1])
    return made
