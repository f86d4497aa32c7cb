PYTHON ?= python3
BIN := .venv/bin
# With an NVIDIA GPU, the torch that the CUDA tests have run on; without, the one that CI tests.
TORCH ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 2.11.0 || echo 2.13.0)
INSTALL = $(BIN)/python -m pip install -c constraints.txt torch==$(TORCH)

.PHONY: demo test test-all lint install

demo: install
	$(BIN)/cgtop demo

test: .venv/.test
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup -m "not slow"

test-all: .venv/.test
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.torch-$(TORCH)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.torch-$(TORCH): pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@rm -f .venv/.torch-*; touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.torch-$(TORCH)
	$(INSTALL) -e '.[$*]'
	@touch $@
