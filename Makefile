PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
SOURCES := pyproject.toml constraints.txt setup.py $(shell find node -name '*.c' -o -name '*.h')

.PHONY: serve test lint

serve: .venv/installed
	$(BIN)/baton serve $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

lint: .venv/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: $(SOURCES)
	@echo "Setting up .venv. The first time, this takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	$(PIP) $$(grep '^torch==' constraints.txt)
	$(PIP) --editable .
	touch $@

.venv/test-tools: .venv/installed
	$(PIP) --group test
	touch $@
