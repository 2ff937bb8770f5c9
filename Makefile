# Every target sets up what it needs, in $(VENV). docs/development.md describes them.

PYTHON ?= python3
VENV ?= .venv
MARKS := triton
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8

.DEFAULT_GOAL := demo
.PHONY: demo setup test test-triton test-lowest lint docs bench gpu-check gpu-compile gpu-work clean
.PHONY: sanitize check-clang check-no-openmp check-aarch64 check-installs

demo: $(VENV)/.libraries $(VENV)/.package
	$(BIN)/sasrec-fast demo

setup: $(VENV)/.tools $(VENV)/.package

test: setup
	$(PYTEST) --dist loadfile --no-loadscope-reorder $(ARGS)
	$(if $(ARGS),,$(MAKE) test-triton MARKS="triton and not slow")

# Triton's interpreter is chosen before triton is imported, so its tests have a process of their own.
test-triton: setup
ifeq ($(shell uname),Linux)
	TRITON_INTERPRET=1 $(PYTEST) --dist worksteal -m "$(MARKS)" $(ARGS)
endif

# The lowest allowed versions have an environment of their own, which uses the checkout's kernels.
LOWEST := build/lowest
QUICK_TESTS := tests/data tests/cli tests/recommender tests/compat/test_export.py tests/studies/test_studies.py \
	$(wildcard tests/*serve*) tests/test_files.py
test-lowest: $(VENV)/.package
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python scripts/install_libraries.py --lowest $(TORCH)
	OMP_NUM_THREADS=1 SASREC_FAST_DATA= $(LOWEST)/bin/python -m pytest --quiet $(or $(ARGS),$(QUICK_TESTS))

lint: $(VENV)/.tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy sasrec_fast

docs: $(VENV)/.tools
	$(BIN)/python -m mkdocs build --strict

bench: setup
	$(BIN)/pytest benchmarks --benchmark-only $(ARGS)

# GPU hosts are often offline, so a Python that already has the libraries is used as it is, with no build.
gpu-check:
	@if $(PYTHON) -c 'import torch, triton, numpy; assert torch.cuda.is_available()' 2>/dev/null; \
	then python=$(PYTHON); else $(MAKE) $(VENV)/.tools || exit; python=$(BIN)/python; fi; \
	$$python -m benchmarks.gpu_check $(ARGS)

gpu-compile: $(VENV)/.tools
	SASREC_FAST_COMPILE=$(or $(SET),tiles) $(BIN)/python -m pytest -rs tests/gpu/test_compile.py $(ARGS)

gpu-work: $(VENV)/.tools
	$(BIN)/python -m benchmarks.gpu_work $(ARGS)

# test-triton-3.6, for example: the Triton tests on another release, which is installed beside the pinned one.
test-triton-%: setup
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/triton-$* 'triton==$*'
	PYTHONPATH=$(CURDIR)/build/triton-$* $(PYTEST) --dist loadfile tests/gpu
	PYTHONPATH=$(CURDIR)/build/triton-$* $(MAKE) test-triton

sanitize check-clang check-no-openmp: $(VENV)/.tools
	scripts/check-build $(BIN)/python $(@:check-%=%) $(ARGS)

check-aarch64:
	scripts/check-aarch64

check-installs: $(VENV)/.tools
	scripts/check-installs $(BIN)/python

clean:
	rm -rf build dist *.egg-info kernels/cpu/*.so $(VENV)/.package

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.libraries: pyproject.toml scripts/install_libraries.py | $(BIN)/pip
	$(BIN)/python scripts/install_libraries.py
	touch $@

$(VENV)/.tools: $(VENV)/.libraries
	$(BIN)/python scripts/install_libraries.py --dev
	touch $@

$(VENV)/.package: pyproject.toml setup.py $(wildcard kernels/cpu/csrc/*) | $(BIN)/pip
	@echo "Compiling the C++ kernels, which takes a minute or two"
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
