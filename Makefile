# Each goal makes its own environment from constraints.txt. PYTHON is 3.11, 3.12 or 3.13.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Many tests start Python anew, which is slow if it must compile our source each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs constraints

demo: $(VENV)/base.installed
	$(BIN)/luigi --module pipelines BuildEngine

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/base.installed
	$(BIN)/enginery schema > configs/schema.json
	$(BIN)/enginery schema --markdown > docs/reference/config-keys.md

# Pins what the environment holds now. Upgrade packages in it first, and run the tests.
constraints: $(VENV)/dev.installed
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/dev.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) torch
	$(INSTALL) --editable '.[all,dev]'
	touch $@
