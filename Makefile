PYTHON ?= python3
VENV := .venv
READY := $(VENV)/.installed
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

PYTEST := pytest --numprocesses 2 --durations 5
# A folder with the public corpora; docs/development.md says what goes in it.
CORPORA ?=
MIRROR := $(if $(CORPORA),--mirror "$(CORPORA)")

.PHONY: run install test test-slow test-slurm test-corpora lint format docs bench pins

run: $(READY)
	snakemake --cores 2

install: $(READY)

$(READY): pyproject.toml envs/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Shardline needs Python 3.11+: make PYTHON=python3.11")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint envs/constraints.txt --editable '.[dev]'
	$(VENV)/bin/python -m compileall -q workflow_lib
	touch $@

test: $(READY)
	$(PYTEST) -m 'not slow and not slurm and not corpora'

test-slow: $(READY)
	$(PYTEST) -m slow

test-slurm: $(READY)
	tests/cluster/install.sh
	$(PYTEST) -m slurm

test-corpora: $(READY)
	$(PYTEST) -m corpora --corpora="$(CORPORA)"

lint: $(READY)
	ruff check
	ruff format --check
	mypy
	lint-imports
	snakefmt --check Snakefile rules
	snakemake --lint

format: $(READY)
	ruff format
	ruff check --fix
	snakefmt Snakefile rules

docs: $(READY)
	python -m workflow_lib.config.reference > docs/configuration.md

bench: $(READY)
	python benchmarks/ner_throughput.py $(MIRROR)
	python benchmarks/ner_quality.py $(MIRROR)
	python benchmarks/engine_memory.py
	python benchmarks/image_conversion.py

pins: $(READY)
	pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -viE '^(nvidia|cuda)' > envs/constraints.txt
