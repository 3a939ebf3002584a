# Everything is installed into .venv, on first use. Only test-gpu uses the machine's own torch.
PYTHON ?= python3
TORCH ?= torch==2.13.0
GPU_PYTHON ?= 3.12
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
# cudatriage exits with 1 when it finds a crash, which is what the demo is for.
FOUND := || [ $$? -eq 1 ]
# One more than the cores, as a test often waits for its job.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 5))')
# Each worker would otherwise rewrite the asserts of every package that has a plug-in, ours too.
PLUGINS := --disable-plugin-autoload -p xdist -p timeout
PYTEST = $(BIN)/pytest $(PLUGINS) --quiet --numprocesses $(WORKERS) --dist loadfile -rs

.PHONY: demo test test-all test-slow bytecode gpu-wheels test-gpu lint benchmarks

demo: .venv/has-tool
	$(BIN)/cudatriage sample_logs/synthetic-class-target.log $(FOUND)
	@echo; echo "Next, a rerun finds the exact element. That needs torch, which is a large download."
	@$(MAKE) --no-print-directory .venv/has-torch
	$(BIN)/cudatriage run -- $(BIN)/python examples/shifted_labels.py $(FOUND)
	@echo; echo "Last, a fix is tried on a copy of the script."
	$(BIN)/cudatriage fix -- $(BIN)/python examples/shifted_labels.py

test: bytecode
	$(PYTEST) -m "not gpu and not slow"

test-all: bytecode
	$(PYTEST) -m "not gpu"

# The tests start Python hundreds of times, and the environment may forbid it to cache our code.
bytecode: .venv/has-test
	$(BIN)/python -m compileall -q cudatriage tests/simulator

test-slow: bytecode
	$(PYTEST) -m "slow and not gpu and not overlapping"

gpu-wheels:
	$(PYTHON) tests/gpu/offline.py --gather $(GPU_PYTHON)

test-gpu:
	$(PYTHON) tests/gpu/offline.py $(GPU_OPTIONS)

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

benchmarks: .venv/has-torch .venv/has-bench
	$(BIN)/python benchmarks/logs.py
	$(BIN)/python benchmarks/probe.py
	$(BIN)/python benchmarks/scan.py
	$(BIN)/python benchmarks/investigation.py
	$(BIN)/python benchmarks/merge.py

.venv/has-tool: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("cudatriage needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	@touch $@

.venv/has-torch: .venv/has-tool
	$(INSTALL) "$(TORCH)" numpy
	@touch $@

# torch comes first, or the frameworks would each pull in a version of their own choosing.
.venv/has-test .venv/has-lint .venv/has-bench: .venv/has-%: .venv/has-torch
	$(INSTALL) --editable ".[$*]"
	@touch $@
