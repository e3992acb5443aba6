PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

# Succeeds if the interpreter $(1) runs and has PYTHON_VERSION. A pyenv shim can exist and not run.
check_version = $(1) --version 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).'

.PHONY: demo install dev test test-slow test-cluster test-gpu lint check-venv

demo: install
	$(BIN)/ood-tuner search digits
	$(BIN)/ood-tuner report digits -o report

install: .venv/installed

dev: .venv/installed-dev

test: dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test-slow: dev
	$(BIN)/pytest -m slow

# Needs root, iproute2 and PostgreSQL's server programs.
test-cluster: dev
	$(BIN)/pytest -m cluster

# Needs an NVIDIA GPU that nothing else uses.
test-gpu: dev
	$(MAKE) --jobs=2 --output-sync test-gpu-training test-gpu-search
	$(BIN)/python -m benchmarks.gpu

test-gpu-%:
	$(BIN)/pytest -m gpu -q -rP --show-capture=stdout tests/gpu/test_gpu_$*.py

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-venv:
	@if [ -e .venv/pyvenv.cfg ] && ! $(call check_version,$(BIN)/python); then \
	  echo ".venv does not run Python $(PYTHON_VERSION): run 'rm -rf .venv', then make again." >&2; \
	  exit 1; \
	fi

$(BIN)/pip: | check-venv
	@if $(call check_version,$(PYTHON)); then \
	  $(PYTHON) -m venv .venv; \
	elif command -v uv >/dev/null; then \
	  uv venv --seed --allow-existing --python $(PYTHON_VERSION) .venv; \
	else \
	  echo "Python $(PYTHON_VERSION) was not found as '$(PYTHON)': install uv ('pipx install uv')" \
	    "and make will download it, or run 'make PYTHON=/path/to/python$(PYTHON_VERSION)'." >&2; \
	  exit 1; \
	fi

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev,cluster,corruptions,embeddings]'
	touch $@ .venv/installed
