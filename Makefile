# Needs Python 3.11 or newer and a C++17 compiler. Everything else goes into .venv.
PYTHON ?= python3
BIN := .venv/bin
# A file stays with one worker, so that its tests share their engines and servers.
PYTEST := $(BIN)/pytest --numprocesses logical --maxprocesses 8 --dist loadfile
KERNELS := $(wildcard $(addprefix gemma_engine/kernels/,*.cc *.h isa/*.h CMakeLists.txt))

.PHONY: run test test-all lint

run: .venv/.installed
	@exec $(BIN)/gemma-serve serve $(ARGS)

test: .venv/.installed-dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: .venv/.installed-dev
	$(PYTEST) $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt $(KERNELS) | $(BIN)/pip
	@echo "Installing the dependencies and compiling the kernels; the first time takes a few minutes."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt $(KERNELS) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.installed
