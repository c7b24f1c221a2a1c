PYTHON ?= python3
NEWEST_PYTHON ?= python3.14
CONDA ?= $(firstword $(shell command -v micromamba; command -v conda) micromamba)
OUT ?= demo-output
JOBS ?= 2
BIN := .venv/bin
READY := .venv/.ready
# DeepSpeed looks for the ninja that it installed.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test test-slow test-oldest test-old-check test-gpu test-upstream test-python lint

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
	$(MAKE) test-oldest test-old-check

OLDEST_TESTS := \
	tests/core/test_adapters.py::test_every_tensor_learns_and_stock_diffusers_reproduces_the_model \
	tests/core/test_resume.py::test_workers_validation_and_an_empty_cache_change_nothing \
	tests/examples/test_run_parler_tts_training.py::test_a_model_comes_from_the_hub_and_the_result_goes_back_whole \
	tests/core/test_downloads.py::test_a_cached_run_outlasts_any_fault_of_the_hub \
	tests/diffusion/test_base_model.py::test_the_demos_model_loads \
	tests/test_docs.py::test_the_fixes_work_one_by_one_in_a_loop_of_ones_own \
	tests/core/test_role_hooks.py tests/diffusion/test_safe_vae.py

.venv/oldest/.ready: $(READY) scripts/oldest_environment.py
	$(BIN)/python scripts/oldest_environment.py $(@D)
	touch $@

test-oldest: .venv/oldest/.ready
	.venv/oldest/bin/python -m pytest -n $(JOBS) -m "(slow_except or not slow) and not cuda" $(OLDEST_TESTS)

# What research repositories pin, and scripts/check.py has to run on.
.venv/python3.8/.ready: | $(READY)
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		python=3.8 'pytorch=2.0=cpu*' accelerate=0.21
	touch $@

test-old-check: .venv/python3.8/.ready
	OLD_PYTHON=$(CURDIR)/$(<D)/bin/python $(BIN)/python -m pytest tests/check/test_old_environment.py

test-gpu: $(READY)
	$(BIN)/python -m pytest -m cuda --require-gpu

# The options rest on how Python stores annotations, and need no torch to test.
test-python:
	$(NEWEST_PYTHON) -m venv --clear .venv/newest
	.venv/newest/bin/python -m pip install --quiet pytest filelock pyyaml tqdm xxhash
	PYTHONPATH=src .venv/newest/bin/python -m pytest --noconftest tests/core/test_command_line.py

# Upstream's scripts import torchvision, which is kept apart so that the other tests still run without it.
test-upstream: $(READY)
	@test -d "$(UPSTREAM)" || { echo "Name a checkout of diffusers: make test-upstream UPSTREAM=folder" >&2; exit 2; }
	test -d .venv/upstream || $(BIN)/python -m pip install --quiet --no-deps --target .venv/upstream torchvision
	UPSTREAM="$(UPSTREAM)" PARLER="$(PARLER)" PYTHONPATH="$(CURDIR)/.venv/upstream" HF_HUB_OFFLINE=1 \
		$(BIN)/python -m pytest -v tests/upstream

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
