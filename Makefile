PYTHON ?= python3
BIN := .venv/bin
PARALLEL := -q -n auto --maxprocesses 8 --dist worksteal

# Modules are compiled when first imported, not all at install, so their bytecode must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full mock-gpu gpu lint wheel

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed
	$(BIN)/pytest $(PARALLEL) -m "not gpu and not full"
	$(BIN)/python -m tests.mock_gpu -m pytest $(PARALLEL) -m "gpu and not full"

test-full: .venv/dev.installed
	$(BIN)/pytest $(PARALLEL) -m "not gpu"

mock-gpu: .venv/dev.installed
	$(BIN)/python -m tests.mock_gpu -m pytest $(PARALLEL) -m gpu
	$(BIN)/python -m tests.mock_gpu -m layerswap selftest --no-timing --seconds 14400

# It installs nothing, so that it runs where there is no network.
gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

wheel: .venv/dev.installed
	.ci/wheel

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	touch $@
