PYTHON ?= python3
VENV ?= .venv
STEPS ?= 400
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.13
BIN := $(VENV)/bin

.PHONY: demo test test-draws test-models test-versions lint bench screenshot

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(BIN)/pytest -n 2

test-draws: $(VENV)/.dev
	NANWATCH_DRAWS=300 $(BIN)/pytest -n 2 -k test_drawn

test-models: $(VENV)/.dev
	$(BIN)/pytest -m download tests

bench: $(VENV)/.dev
	for workload in small tiny300 transformer convnet distilgpt2; do \
		$(BIN)/python benchmarks/step_time.py $$workload $(STEPS) || exit; \
	done
	$(BIN)/python benchmarks/repair.py $(STEPS)
	$(BIN)/python benchmarks/simulated_device.py tiny300 transformer
	$(BIN)/python benchmarks/counts.py tiny300
	$(BIN)/python benchmarks/memory_and_diagnosis.py distilgpt2
	$(BIN)/python benchmarks/long_run.py
	$(BIN)/python benchmarks/outcomes.py
	$(BIN)/python benchmarks/bad_records.py time
	$(BIN)/python benchmarks/bad_records.py memory
	$(BIN)/python benchmarks/divergence.py sgd
	$(BIN)/python benchmarks/divergence.py adamw

screenshot: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet playwright
	$(BIN)/python docs/make_screenshot.py

test-versions:
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet -c constraints-oldest.txt -e ".[dev]"
	.venv-oldest/bin/pytest -n 2
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager -e ".[dev]"
	.venv-newest/bin/pytest -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt torch -e ".[$*]"
	touch $@
