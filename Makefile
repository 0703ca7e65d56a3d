PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint bench notebooks

demo: $(VENV)/.base
	$(BIN)/qiskit-qnn train iris

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/.dev
	$(BIN)/jupyter-execute --inplace notebooks/*.ipynb

bench: $(VENV)/.bench $(VENV)/mindquantum
	$(BIN)/python -m benchmarks.speed

# It pins an old rich, so the two get a folder of their own. Some platforms have no build of it.
$(VENV)/mindquantum: | $(VENV)/.bench
	-$(BIN)/pip install -q --target $@ --no-deps mindquantum rich==10.9.0 colorama commonmark

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
