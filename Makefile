PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
INSTALL ?= $(BIN)/python -m pip install

# The tests of training jobs, which depend most on the release of torch.
JOB_TESTS := tests/distributed tests/core/replay tests/core/privacy

# One thread each: idle OpenMP threads spin, and would starve the other processes.
TESTING := OMP_NUM_THREADS=1 INSTALL_TOOLS=1
PARALLEL := -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: setup demo test lint lowest gpu-check torch-range torch-oldest torch-newest

setup: $(READY)

# Options go in ARGS: make demo ARGS="--attack nan", make test ARGS="tests/sim/datasets -x".
demo: $(READY)
	@$(BIN)/gradward demo $(ARGS)

# In a part of the tests, each installs the system tools that it needs.
test: $(READY)
	@$(if $(ARGS),,.ci/packages all)
	$(TESTING) $(BIN)/python -m pytest $(PARALLEL) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Some of the tests again, with the oldest release of each dependency.
lowest: $(READY)
	$(TESTING) $(BIN)/python .ci/lowest $(ARGS)

# On a machine with GPUs. It uses the environment if there is one, and else $(PYTHON) as it is.
gpu-check:
	@.ci/gpu-check $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) $(or $(RESULTS),gpu-check.md)

# The job tests with the oldest supported torch and the newest, each in an environment of its own.
torch-range: torch-oldest torch-newest

torch-oldest torch-newest: torch-%:
	@PYTHON=$(PYTHON) .ci/torch $* $(VENV)/$@ >&2
	$(TESTING) $(VENV)/$@/bin/python -m pytest $(PARALLEL) $(or $(ARGS),$(JOB_TESTS))

# Set-up writes to standard error, which leaves standard output to `make demo ARGS=--json`.
$(READY): pyproject.toml constraints.txt | $(BIN)/pip
	@$(INSTALL) --constraint constraints.txt --editable ".[dev]" >&2
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "gradward needs Python 3.11 or later. Name one: make PYTHON=python3.11" >&2; exit 2; }
	@$(PYTHON) -m venv $(VENV) >&2
