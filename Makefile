# Every target sets up what it needs in .venv. See docs/development.md.

PYTHON ?= python3
TORCH ?= torch==2.13.0
# Where pip's own index has only CUDA builds of torch, PyTorch's CPU index saves several GB.
TORCH_INDEX_URL ?=
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 4 --dist worksteal
BENCH ?=

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.services/bin
# Without cached bytecode, each command that a test or benchmark starts would compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-all crash-test lint format openapi bench install install-dev clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' Makefile

demo: install ## Convert a real DeepSpeed checkpoint through the daemon
	@$(BIN)/python scripts/demo.py

test: install-dev ## Run the quick tests, which need no service
	$(BIN)/python -m pytest -m 'not slow' $(PYTEST_ARGS)

test-all: install-dev ## Also run those with live frameworks and services; skip what is missing
	$(BIN)/python -m pytest $(PYTEST_ARGS)

crash-test: install-dev ## Kill jobs 100 times at seeded random moments
	SHARDMILL_KILLS=100 $(BIN)/python -m pytest tests/crash

lint: install-dev ## Check style, formatting, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install-dev ## Format the code and sort its imports
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

openapi: install ## Write the OpenAPI document anew
	$(BIN)/python -m shardmill.api.openapi > openapi/openapi.json

bench: install-dev ## Run the benchmarks, or those named in BENCH
	$(BIN)/python -m benchmarks $(BENCH)

install: .venv/.installed ## Install shardmill in .venv

install-dev: .venv/.installed-dev ## Also install the tools for tests and benchmarks

clean: ## Remove .venv, the services, and what the demo and benchmarks wrote
	rm -rf .venv .services .bench demo-output build dist

.venv/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shardmill needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv .venv
	$(INSTALL) $(if $(TORCH_INDEX_URL),--index-url '$(TORCH_INDEX_URL)') '$(TORCH)'
	@touch $@

.venv/.installed: pyproject.toml | .venv/.torch
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q app workers
	@touch $@

.venv/.installed-dev: pyproject.toml Makefile tests/live/judges.txt | .venv/.installed
	$(INSTALL) --no-compile --editable '.[dev]'
	@# Only its dataset reader is used, to judge our output, and that needs none of its dependencies.
	$(INSTALL) --no-compile --no-deps megatron-core==0.16.1
	@# Megatron's wheel is built for Python 3.12, but all that runs here is pure Python.
	rm -rf .venv/judges
	$(INSTALL) --no-compile --no-deps --target .venv/judges --requirement tests/live/judges.txt
	$(INSTALL) --no-compile --no-deps --target .venv/judges --only-binary :all: \
		--python-version 3.12 --ignore-requires-python megatron-core==0.19.2
	@touch $@
