PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: demo test test-quick lint gpu-check

demo: .venv/.installed
	$(BIN)/fastvehicle demo

test: lint
	$(BIN)/pytest -q -n 2

test-quick: .venv/.installed-test
	$(BIN)/pytest -q -n 2 -m "not slow"

gpu-check: .venv/.installed-test
	$(BIN)/python tools/gpu_check.py

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run the interpreter instead of searching PATH: a pyenv shim exists even if its version does not.
$(BIN)/python:
	@$(PYTHON) -c "" 2>/dev/null || { \
		echo "Cannot run $(PYTHON). Install Python $(PYTHON_VERSION), for example with 'pyenv install $(PYTHON_VERSION)' or" \
			"'uv python install $(PYTHON_VERSION)', or select an interpreter with 'make PYTHON=/path/to/python'." >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv

# Compiling every module of torch to bytecode would double the time to install.
.venv/.installed: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e .
	touch $@

.venv/.installed-test: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e ".[test]"
	touch $@ .venv/.installed
