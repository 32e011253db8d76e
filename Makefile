# The GPU targets run in a PYTHON that is given on the command line as it is, and install nothing.
OWN_PYTHON := $(if $(filter command line,$(origin PYTHON)),$(PYTHON))
PYTHON ?= python3
VENV := .venv
READY := $(VENV)/.installed
OWN_PATH := $(PATH)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# uv reads none of pip's settings, and a site may name its own torch wheel there.
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif

WORKERS ?= 2
PYTEST := pytest --numprocesses $(WORKERS) --dist worksteal --durations 5
# A folder with the public corpora; docs/reference/development.md says what goes in it.
CORPORA ?=
MIRROR := $(if $(CORPORA),--mirror "$(CORPORA)")
BENCH ?= ner_throughput sft_throughput saving loading conversion balance tagging dry_run scale \
	fast_paths ner_quality engine_memory lora_memory rehearsal image_conversion near_copies corpus ner_labels \
	ner_inference corpus_tagging

# `cpu` runs the GPU targets at a tiny size. ARGS go to pytest, or to the benchmark.
DEVICE ?= cuda
ARGS ?=
FROM_CHECKOUT := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}"
GPU_PYTHON := $(FROM_CHECKOUT) HF_HUB_OFFLINE=1 $(if $(filter cpu,$(DEVICE)),TRITON_INTERPRET=1 OMP_WAIT_POLICY=passive) \
	$(if $(OWN_PYTHON),PATH="$(OWN_PATH)" $(OWN_PYTHON),python)
GPU_READY := $(if $(OWN_PYTHON),,$(READY))

FLOORS := .venv-floors
FLOOR_TESTS ?= tests/models tests/chat tests/inference tests/stored tests/checks/test_memory.py \
	tests/tasks/test_task_contract.py tests/training/test_steady_step.py tests/training/test_exports.py

.PHONY: run install test test-slow test-slurm test-corpora test-full test-floors test-gpu bench-gpu \
	lint format docs peers bench pins

run: $(READY)
	snakemake --cores 2

install: $(READY)

$(READY): pyproject.toml envs/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Shardline needs Python 3.11+: make PYTHON=python3.11")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint envs/constraints.txt uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV) --constraint envs/constraints.txt --editable '.[dev]'
	$(VENV)/bin/python -m compileall -q workflow_lib kernels
	touch $@

test: $(READY)
	$(PYTEST) -m 'not slow and not slurm and not corpora and not full'

test-slow: $(READY)
	$(PYTEST) -m 'slow and not full'

test-slurm: $(READY)
	tests/cluster/install.sh
	$(PYTEST) -m 'slurm and not full'

test-corpora: $(READY)
	$(PYTEST) -m 'corpora and not full' --corpora="$(CORPORA)"

test-full: $(READY)
	tests/cluster/install.sh
	$(PYTEST) --corpora="$(CORPORA)"

$(FLOORS)/.installed: pyproject.toml envs/floors.txt envs/floors-excluded.txt
	test -x $(FLOORS)/bin/pip || $(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/pip install --quiet --constraint envs/constraints.txt uv
	$(FLOORS)/bin/uv pip install --quiet --compile-bytecode --python $(FLOORS) --constraint envs/floors.txt \
		--excludes envs/floors-excluded.txt --requirements pyproject.toml --extra dev
	touch $@

test-floors: $(FLOORS)/.installed
	$(FROM_CHECKOUT) $(FLOORS)/bin/python -m $(PYTEST) -m 'not slow and not corpora and not full' $(FLOOR_TESTS)
	$(MAKE) test-gpu DEVICE=cpu PYTHON=$(FLOORS)/bin/python

test-gpu: $(GPU_READY)
	@$(GPU_PYTHON) envs/check_gpu_packages.py
	$(GPU_PYTHON) -m pytest tests/gpu --device $(DEVICE) --tb short --durations 5 --disable-warnings \
		$(if $(filter cpu,$(DEVICE)),-m 'not full') $(ARGS)

bench-gpu: $(GPU_READY)
	@$(GPU_PYTHON) envs/check_gpu_packages.py
	$(GPU_PYTHON) -m benchmarks.gpu --device $(DEVICE) $(ARGS)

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
	python -m workflow_lib.config.reference > docs/reference/configuration.md

peers: .venv-training/.installed .venv-loading/.installed .venv-corpus/.installed

.venv-%/.installed: benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

# All of them run, even after one has missed its target.
bench: $(READY) peers
	@missed=; for name in $(BENCH); do python -m benchmarks.$$name $(MIRROR) || missed="$$missed $$name"; done; \
	test -z "$$missed" || { echo "Missed or failed:$$missed"; exit 1; }

pins: $(READY)
	uv pip freeze --python $(VENV) --exclude-editable | sed 's/+cpu$$//' | grep -viE '^(nvidia|cuda|pip=)' > envs/constraints.txt
