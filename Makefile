PYTHON ?= python3
NEWEST_PYTHON ?= python3.14
OUT ?= demo-output
JOBS ?= 2
BIN := .venv/bin
READY := .venv/.ready
# DeepSpeed looks for the ninja that it installed.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test test-slow test-gpu test-upstream test-python lint standalone

setup: $(READY)

$(READY): pyproject.toml requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	touch $@

demo: $(READY)
	$(BIN)/python -m steadytrain demo --output_dir "$(OUT)"

test: $(READY)
	$(BIN)/python -m pytest -n $(JOBS) -m "not slow and not cuda"

test-slow: $(READY)
	$(BIN)/python -m pytest -n $(JOBS) -m "slow and not cuda"

test-gpu: $(READY)
	$(BIN)/python -m pytest -m cuda --require-gpu

# The options rest on how Python stores annotations, and need no torch to test.
test-python:
	$(NEWEST_PYTHON) -m venv --clear .venv/newest
	.venv/newest/bin/python -m pip install --quiet pytest tqdm
	PYTHONPATH=src .venv/newest/bin/python -m pytest --noconftest tests/core/test_command_line.py

# Upstream's scripts import torchvision, which is kept apart so that the other tests still run without it.
test-upstream: $(READY)
	@test -d "$(UPSTREAM)" || { echo "Name a checkout of diffusers: make test-upstream UPSTREAM=folder" >&2; exit 2; }
	test -d .venv/upstream || $(BIN)/python -m pip install --quiet --no-deps --target .venv/upstream torchvision
	UPSTREAM="$(UPSTREAM)" PYTHONPATH="$$(cd "$(UPSTREAM)" && pwd)/src:$(CURDIR)/.venv/upstream" \
		$(BIN)/python -m pytest -v tests/upstream

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

standalone: $(READY)
	for script in examples/*/[!_]*.py; do \
		$(BIN)/python scripts/standalone.py $$script standalone/$$(basename $$script) || exit 1; \
	done
