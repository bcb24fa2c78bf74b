# Needs only Python 3.11+ and make. Everything else is installed into $(VENV) on first use.
PYTHON ?= python3
VENV ?= .venv
SOURCES := mxfp4_moe_plugin tests

# vLLM starts several processes, and without bytecode each compiles thousands of modules again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test lint install

demo: install
	$(VENV)/bin/mxfp4-moe demo

test: lint
	$(VENV)/bin/python -m pytest $(PYTEST_ARGS)

lint: install
	$(VENV)/bin/ruff check $(SOURCES)
	$(VENV)/bin/ruff format --check $(SOURCES)
	$(VENV)/bin/mypy

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml | $(VENV)/bin/uv
	$(VENV)/bin/uv pip install --python $(VENV)/bin/python --editable '.[vllm,dev]'
	touch $@

$(VENV)/bin/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check uv
