PYTHON ?= python3
BIN := .venv/bin
PLUGINS := $(wildcard plugins/*)

.PHONY: demo test test-gpu learn soak lint

demo: .venv/.run
	$(BIN)/rlcore run quickstart

test: .venv/.dev
	$(BIN)/pytest

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu

learn: .venv/.dev
	$(BIN)/pytest -m learn -s

soak: .venv/.dev
	$(BIN)/python tests/support/soak.py 200

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The release of torch that the tests run on. rlcore itself takes 2.11 and later.
.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

.venv/.run: .venv/.torch pyproject.toml $(PLUGINS:%=%/pyproject.toml)
	$(BIN)/pip install --quiet -e . $(PLUGINS:%=-e %)
	touch $@

.venv/.dev: .venv/.run
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@
