PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin

# The CUDA extra that suits the driver and the oldest GPU, where there is one. core/cuda_support.py has the same rule.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { gpu = 1; if (int($$1) < 580 || ($$2 + 0 > 0 && $$2 + 0 < 7.5)) old = 1 } END { if (gpu) print old ? "cuda12" : "cuda13" }')
EXTRAS := dev$(CUDA:%=,%)

# A strict editable install links each file, so it is redone when the list of files changes.
FILES := $(shell find api cluster core storage tasks -name '*.py' -o -name '*.cu' -o -name '*.cuh' | sort | cksum | cut -d' ' -f1)
INSTALLED := $(VENV)/installed-$(FILES)

# Python compiles the few modules that get used. pip would spend minutes on all the others.
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile --config-settings editable_mode=strict --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-system lint install install-torch

demo: install
	$(BIN)/tilewright demo

# The tests have all the cores between them, so further threads of BLAS and PyTorch would only spin.
test: install-torch
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(JOBS) -m 'not (ray or exhaustive or system)'

# These start Ray, or interrupt a job at each of its operations. They are few, and take as long as all the others.
test-slow: install-torch $(BIN)/snakemake
	$(BIN)/pytest -n $(JOBS) -m '(ray or exhaustive) and not system'

# These need root and the packages in .ci/install_packages. Each starts a cluster, so they take turns.
test-system: install
	$(BIN)/pytest -m system tests/system

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build && $(abspath $(BIN))/mypy --config-file ../pyproject.toml
	cd build && $(abspath $(BIN))/lint-imports --config ../pyproject.toml --no-cache

install: $(INSTALLED)

install-torch: $(VENV)/torch-installed

$(VENV)/torch-installed: pyproject.toml | install
	$(PIP_INSTALL) '.[dev-torch,dev-recipes]'
	@touch $@

# In an environment of its own, since it and Ray want different versions of one library.
$(BIN)/snakemake: | install
	$(PYTHON) -m venv $(VENV)/snakemake
	$(VENV)/snakemake/bin/pip install --quiet --no-compile snakemake
	ln -sf ../snakemake/bin/snakemake $@

$(INSTALLED): pyproject.toml setup.py $(wildcard storage/native/*.[ch] tasks/*/*.c) $(if $(wildcard build/__editable__*),,FORCE)
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Tilewright needs Python 3.11 or later: try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) '.[$(EXTRAS)]'
	@rm -f $(VENV)/installed-* && touch $@

FORCE:
