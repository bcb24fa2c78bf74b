# Needs only Python 3.11+ and make. Everything else is installed into $(VENV) on first use.
PYTHON ?= python3
VENV ?= .venv
SOURCES := mxfp4_moe_plugin tests docs deploy
# The tests run side by side, so torch's own threads would only compete with them.
PYTEST := OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest
SIDE_BY_SIDE := --numprocesses auto --maxprocesses 4 --dist loadgroup
PYTEST_ARGS ?= $(SIDE_BY_SIDE)
ON_THE_OLDEST_VLLM ?= $(patsubst %,tests/vllm/test_%.py,plugin engine block_check integrity shared) \
	tests/vllm/test_stock.py::test_tensors_under_other_names_serve_and_reload
INSTALL := $(VENV)/bin/uv pip install --python $(VENV)/bin/python

# vLLM starts several processes, and without bytecode each compiles thousands of modules again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo quick test lint install

demo: $(VENV)/installed
	$(VENV)/bin/mxfp4-moe demo

# Nearly all of the second run is one group, which would leave the other processes idle.
test: install lint
	$(PYTEST) $(PYTEST_ARGS)
	PYTHONPATH=$(abspath $(VENV))/vllm-oldest $(PYTEST) $(SIDE_BY_SIDE) --dist load $(ON_THE_OLDEST_VLLM)

quick: lint
	$(PYTEST) $(SIDE_BY_SIDE) -m 'not (slow or gpu or gfx950 or on_gpu)'

lint: $(VENV)/installed
	$(VENV)/bin/ruff check $(SOURCES)
	$(VENV)/bin/ruff format --check $(SOURCES)
	$(VENV)/bin/mypy --num-workers auto

install: $(VENV)/installed $(VENV)/oldest-vllm-installed $(VENV)/sglang-installed $(VENV)/deploy-tools-installed

$(VENV)/installed: pyproject.toml | $(VENV)/bin/uv
	$(INSTALL) --editable '.[vllm,dev]'
	touch $@

# It differs from the newest only in itself and one package, so it too gets a folder.
$(VENV)/oldest-vllm-installed: Makefile | $(VENV)/bin/uv
	$(INSTALL) --no-deps --target $(VENV)/vllm-oldest 'vllm==0.35.*' orjson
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
