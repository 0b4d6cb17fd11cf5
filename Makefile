PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
SOURCES := pyproject.toml constraints.txt setup.py $(shell find node -name '*.c' -o -name '*.h')

.PHONY: serve test lint pytest

serve: .venv/installed
	$(BIN)/baton serve $(ARGS)

test: lint pytest

pytest: .venv/test-tools
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup --no-loadscope-reorder $(ARGS)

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
	PYTHONWARNINGS=ignore $(PIP) --editable .
	touch $@

.venv/test-tools: .venv/installed
	$(PIP) --group test
	if [ $$(uname) = Linux ]; then $(PIP) --no-deps nixl nixl-cu12; fi  # its dependencies are gigabytes of CUDA
	touch $@

# With the Python that is at hand, since a GPU machine has its own build of torch and often no network.
DEVICE ?= cuda

.PHONY: gpu-check
gpu-check:
	$(PYTHON) -m benchmarks.gpu --device $(DEVICE) $(ARGS)
