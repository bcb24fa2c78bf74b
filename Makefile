# Needs only Python 3.11+ and make. Everything else is installed into $(VENV) on first use.
PYTHON ?= python3
VENV ?= .venv
SOURCES := mxfp4_moe_plugin tests docs deploy
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 4 --dist loadgroup
INSTALL := $(VENV)/bin/uv pip install --python $(VENV)/bin/python

# vLLM starts several processes, and without bytecode each compiles thousands of modules again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test lint install

demo: $(VENV)/installed
	$(VENV)/bin/mxfp4-moe demo

# The tests run side by side, so torch's own threads would only compete with them.
test: install lint
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check $(SOURCES)
	$(VENV)/bin/ruff format --check $(SOURCES)
	$(VENV)/bin/mypy

install: $(VENV)/installed $(VENV)/sglang-installed $(VENV)/deploy-tools-installed

$(VENV)/installed: pyproject.toml | $(VENV)/bin/uv
	$(INSTALL) --editable '.[vllm,dev]'
	touch $@

# SGLang's pins clash with vLLM's, so it gets a folder that only its tests put on the path.
$(VENV)/sglang-installed: tests/sglang/requirements.txt | $(VENV)/bin/uv
	$(INSTALL) --no-deps --target $(VENV)/sglang-overlay --requirements $<
	touch $@

$(VENV)/deploy-tools-installed: tests/deploy/tools.py | $(VENV)/installed
	$(VENV)/bin/python -m tests.deploy.tools
	touch $@

$(VENV)/bin/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check uv
