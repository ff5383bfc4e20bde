PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/base
	$(BIN)/anymul demo

test: .venv/dev
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The demo takes the CUDA back end too where there is an NVIDIA driver.
.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(shell command -v nvidia-smi),[cuda])"
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/base
