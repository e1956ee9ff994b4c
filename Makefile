PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
INSTALL ?= $(BIN)/python -m pip install

.PHONY: setup demo test lint lowest

setup: $(READY)

# Options go in ARGS: make demo ARGS="--attack nan", make test ARGS="tests/sim/datasets -x".
demo: $(READY)
	@$(BIN)/gradward demo $(ARGS)

# One thread each: idle OpenMP threads spin, and would starve the other processes.
test: $(READY)
	@.ci/packages
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Some of the tests again, with the oldest release of each dependency.
lowest: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python .ci/lowest $(ARGS)

# Set-up writes to standard error, which leaves standard output to `make demo ARGS=--json`.
$(READY): pyproject.toml constraints.txt | $(BIN)/pip
	@$(INSTALL) --constraint constraints.txt --editable ".[dev]" >&2
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "gradward needs Python 3.11 or later. Name one: make PYTHON=python3.11" >&2; exit 2; }
	@$(PYTHON) -m venv $(VENV) >&2
