PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/cgtop demo_configs/linear.yaml

test: .venv/.test
	$(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.cgtop

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.cgtop: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e .
	@touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.cgtop
	$(BIN)/python -m pip install -c constraints.txt -e '.[$*]'
	@touch $@
