PYTHON ?= python3
OUT ?= demo-output
JOBS ?= 2
BIN := .venv/bin
READY := .venv/.ready
# DeepSpeed looks for the ninja that it installed.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test test-slow test-gpu lint standalone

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

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

standalone: $(READY)
	for script in examples/*/[!_]*.py; do \
		$(BIN)/python scripts/standalone.py $$script standalone/$$(basename $$script) || exit 1; \
	done
