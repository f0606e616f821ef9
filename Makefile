PYTHON ?= python3
VENV ?= .venv
# The backend of `make check`'s ResNet test. Name another where Paddle has no wheel.
RESNET ?= paddle
export OPSPEC_WERROR ?= ON

.PHONY: help install check check-full check-ops check-resnet quick test lint format pytest power docs
help:
	@echo "make check       set up, then run opspec check --quick and opspec resnet paddle"
	@echo "make check-full  the same, with every case of opspec check"
	@echo "make quick       set up, then run the linters, mypy and the fast tests"
	@echo "make test        set up, then run the linters, mypy and every test"
	@echo "make docs        regenerate the generated pages and type stubs"
	@echo "make power       score the suite on faulty and correct backends"

$(VENV)/.dependencies: pyproject.toml constraints.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -c constraints.txt --editable '.[all,dev]'
	touch $@

# Tests and scores run side by side, so each gets one thread. glibc is to keep large temporaries.
# They start hundreds of processes, each of which would compile the source again.
SHARING := PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456
# By default the files with the fewest tests come last, and those are the slowest.
PYTEST := $(SHARING) $(VENV)/bin/pytest -q -rsfE -n auto --maxprocesses 4 --dist loadfile \
	--no-loadscope-reorder

SOURCES := $(shell find native -type f -not -name '*.py' -not -name '*.pyc')
$(VENV)/.built: $(VENV)/.dependencies $(SOURCES)
	@if [ -e $@ ]; then $(VENV)/bin/python -m pip install --quiet --no-deps --editable .; fi
	$(VENV)/bin/python -c 'import opspec; opspec.load("native")'
	touch $@

install: $(VENV)/.built

# Side by side, as the ResNet run leaves a core idle for most of its time. Its report comes last.
check: CASES := --quick
check check-full: install
	@mkdir -p build
	@$(MAKE) --no-print-directory --jobs 2 --keep-going CASES=$(CASES) check-ops check-resnet; \
		status=$$?; cat build/resnet.log; exit $$status

check-ops:
	$(VENV)/bin/opspec check $(CASES)

check-resnet:
	$(VENV)/bin/opspec resnet $(RESNET) > build/resnet.log 2>&1

quick: lint
	$(PYTEST) -m "not slow"

test: lint pytest

lint: install format-check
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

format: install
	$(VENV)/bin/ruff check --fix
	$(VENV)/bin/ruff format

# This includes the tests of `make cuda-emulate`.
pytest: install
	$(PYTEST) --durations 15

power: install
	cd tests && $(SHARING) $(abspath $(VENV))/bin/python -m support.power
	cd tests && $(SHARING) $(abspath $(VENV))/bin/python -m support.naming

docs: install
	$(VENV)/bin/python -m opspec_conformance.reporting.manual > docs/ops.md
	$(VENV)/bin/python -m opspec_conformance.reporting.api > docs/api.md
	$(VENV)/bin/python -m opspec_conformance.reporting.stubs
	$(VENV)/bin/python -m opspec_conformance.reporting.cause_table docs/causes.md
	$(VENV)/bin/python docs/generate_divergences.py

include native/native.mk native/cuda/cuda.mk
