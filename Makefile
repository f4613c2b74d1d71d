PYTHON ?= python3
CUDA ?= 13
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
LIBRARIES := .venv/libraries
ON_WINDOWS := tests/session $(wildcard tests/shipping/test_shipped_*.py) $(wildcard tests/compiled/test_*cache*.py) \
	$(patsubst %,tests/compiled/test_%.py,changing_files other_systems native_processes threads_and_memory \
	native_trees native_loops native_text vector_functions)
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# With no cached bytecode, each process that a test starts would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-thorough test-targets test-windows test-downloads test-libraries test-gpu lint bench

demo: .venv/installed
	$(BIN)/onnxloom run examples/wine.onnx examples/wine.csv --keep id

test: demo .venv/installed-test
	$(PYTEST) -m 'not download and not elsewhere and not thorough'

# The long lists of cases, such as ONNX's own.
test-thorough: .venv/installed-test
	$(PYTEST) -m thorough

# Wheels and C libraries for other systems and processors, and npm packages.
test-targets: .venv/installed-test
	$(PYTEST) -m elsewhere

# The runtime, the cache and shipped models on Windows' Python. It needs Wine and micromamba.
test-windows: .venv/installed-test
	$(BIN)/python scripts/windows -m pytest -q -W error::RuntimeWarning -m 'not elsewhere' $(ON_WINDOWS)

# MiniLM and a piper voice, from Hugging Face.
test-downloads: .venv/installed-test
	$(PYTEST) -m download

# Libraries that use onnxruntime, on it and on onnxloom. They pin packages that the tests need, so they live apart.
test-libraries: $(LIBRARIES)/installed
	$(LIBRARIES)/bin/python scripts/libraries $(TASKS)

# The tests that take a GPU, on a real one, and a step's time beside PyTorch's. For CUDA 12: make test-gpu CUDA=12
test-gpu: .venv/installed-test .venv/installed-cuda$(CUDA)
	$(INSTALL) torch
	$(BIN)/pytest -q --real-gpu tests/training
	$(BIN)/python -m benchmarks.gpu

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-test .venv/installed-bench
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

$(LIBRARIES)/installed: pyproject.toml scripts/libraries/requirements.txt
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/pip install --quiet --disable-pip-version-check --no-compile -r scripts/libraries/requirements.txt -e .
	touch $@

# The tests import few of these packages' modules, so compiling them all would be slower.
.venv/installed-%: .venv/installed
	$(INSTALL) --no-compile -e '.[$*]'
	touch $@
