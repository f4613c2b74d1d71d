PYTHON ?= python3
BIN := .venv/bin
# Python compiles the modules that it imports, which are few of those that pip would compile.
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-downloads lint bench

demo: .venv/installed
	$(BIN)/onnxloom run examples/wine.onnx examples/wine.csv --keep id

test: demo .venv/installed-test
	$(PYTEST) -m 'not download'

# MiniLM and a piper voice, from Hugging Face.
test-downloads: .venv/installed-test
	$(PYTEST) -m download

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-test
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) '.[$*]'
	touch $@
