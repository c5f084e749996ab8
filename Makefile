PYTHON ?= python3
BIN := .venv/bin

# Modules are compiled when first imported, not all at install, so their bytecode must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint wheel

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: .venv/dev.installed
	.ci/wheel

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	touch $@
