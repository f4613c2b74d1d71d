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


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="run only the tests that take a GPU, on CuPy itself")


def pytest_configure(config):
    if config.getoption("--real-gpu"):
        from onnxloom.training.errors import TrainingError
        from onnxloom.training.fitting.cuda import Cuda

        try:
            Cuda(0)
        except TrainingError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--real-gpu"):
        items[:] = [item for item in items if "gpu" in item.fixturenames]
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.fixture(params=["compiled", "numpy"])
def engine(request):
    return request.param


@pytest.fixture
def gpu(request, monkeypatch):
    """Makes `device="cuda"` work: on a stand-in for CuPy, or with --real-gpu on CuPy itself."""
    from support.cupy_stand_in import stand_in

    if not request.config.getoption("--real-gpu"):
        stand_in(monkeypatch)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """The executables that the test compiles, with a cache of its own in `tmp_path / "cache"`."""
    from onnxloom.compiler import pipeline

    made, run_stages = [], pipeline.run_stages
    monkeypatch.setenv("ONNXLOOM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(pipeline, "run_stages", lambda *given: made.append(run_stages(*given)) or made[-1])
    return made
