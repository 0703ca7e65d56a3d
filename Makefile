PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Where test-lowest and test-newest keep their environments, and the Pythons that they use.
ENVS ?= $(abspath $(VENV))/versions
LOWEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.14
UV := PATH="$(ENVS)/python$(NEWEST_PYTHON)/bin:$$PATH" $(ENVS)/uv/bin/uv

.PHONY: demo test test-slow test-lowest test-newest torch gpu lint bench bench-gpu notebooks

demo: $(VENV)/.base
	$(BIN)/qiskit-qnn train iris

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow

test-lowest: $(ENVS)/uv
	$(call test-versions,lowest,$(LOWEST_PYTHON),lowest-direct)

test-newest: $(ENVS)/uv $(ENVS)/python$(NEWEST_PYTHON)
	$(call test-versions,newest,$(NEWEST_PYTHON),highest)

# The quick tests that lean most on other libraries.
VERSION_TESTS := tests/tables tests/cli tests/plots tests/test_environments.py \
	tests/test_storage.py tests/runs/test_ledger.py tests/estimators/test_classifier.py \
	tests/estimators/test_pickling.py tests/experiments/test_crossval.py \
	tests/training/test_optimizers.py tests/backends/native/test_simulator.py \
	tests/backends/native/test_noisy_simulator.py tests/backends/test_aer.py \
	tests/backends/ibm/test_fits.py

# Installs the environment $(1), on Python $(2) and by uv's resolution $(3). Then it trains and
# predicts with the command, and runs those tests. Numba's cache is kept apart for each.
test-lowest test-newest: export NUMBA_CACHE_DIR = $(ENVS)/numba-$@
define test-versions
	$(UV) venv -q --allow-existing --python $(2) $(ENVS)/$(1)
	$(UV) pip install -q --python $(ENVS)/$(1) --upgrade --resolution $(3) -e ".[dask]"
	$(UV) pip install -q --python $(ENVS)/$(1) pytest rich
	$(ENVS)/$(1)/bin/qiskit-qnn train iris --seed 0 --out $(ENVS)/$(1)/iris.qnn
	$(ENVS)/$(1)/bin/qiskit-qnn predict $(ENVS)/$(1)/iris.qnn iris --out $(ENVS)/$(1)/iris.csv
	$(ENVS)/$(1)/bin/pytest -q -p no:cacheprovider -m "not slow" $(VERSION_TESTS)
endef

$(ENVS)/uv:
	$(PYTHON) -m pip install -q --target $@ uv

# Without micromamba, uv looks for this Python on the PATH, or downloads it.
$(ENVS)/python$(NEWEST_PYTHON):
	if command -v micromamba; then micromamba create -q -y -p $@ -c conda-forge python=$(NEWEST_PYTHON); fi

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
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.layer
	$(BIN)/python -m benchmarks.states
	$(BIN)/python -m benchmarks.realism
	$(BIN)/python -m benchmarks.surrogate
	$(BIN)/python -m benchmarks.pure
	$(BIN)/python -m benchmarks.tables

# On a machine with a GPU. A peer that doesn't install is left out of the table.
bench-gpu: $(VENV)/.bench torch gpu
	-$(BIN)/pip install -q "jax[cuda13]" tensorcircuit-ng flagquantum
	$(BIN)/python -c "from qiskit_qnn.backends.native.cuda import card; card.current_card()"
	$(BIN)/pytest -q tests/backends/native/test_cuda.py tests/test_gpu.py
	$(BIN)/pytest -q tests/backends/test_contract.py -k gpu
	$(BIN)/python -m benchmarks.gpu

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
