PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow torch gpu lint bench notebooks

demo: $(VENV)/.base
	$(BIN)/qiskit-qnn train iris

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow

# With it, the tests of the PyTorch layer run too, on the version that they were written for.
# On Linux, have pip prefer PyTorch's CPU builds.
torch: $(VENV)/.dev
	$(BIN)/pip install -q -e ".[torch]" torch==2.13.0

# With it, the GPU's kernels are compiled and simulated in the tests. That needs no GPU.
gpu: $(VENV)/.dev
	$(BIN)/pip install -q -e ".[gpu]"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: torch
	$(BIN)/jupyter-execute --inplace notebooks/*.ipynb

bench: $(VENV)/.bench $(VENV)/mindquantum torch
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.layer
	$(BIN)/python -m benchmarks.states
	$(BIN)/python -m benchmarks.tables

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
