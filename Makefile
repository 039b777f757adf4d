PYTHON ?= python3
BIN := .venv/bin

.PHONY: install train test

install: .venv/.with-extras

train: .venv/.with-core
	$(BIN)/python train.py

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadgroup -q

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.with-core: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.with-extras: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[test]"
	touch $@ .venv/.with-core
