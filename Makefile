PYTHON ?= python3
VENV ?= .venv
STEPS ?= 400
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.13
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet --no-compile

# Few of the installed files are ever imported, so each is compiled at its first import, and must then be kept.
unexport PYTHONDONTWRITEBYTECODE

EXTRAS_demo := demo
EXTRAS_dev := dev
ifeq ($(shell uname -s),Linux)
EXTRAS_dev := dev,deepspeed
test test-draws: export NANWATCH_REQUIRE_DEEPSPEED := 1
endif
EXTRAS_models := $(EXTRAS_dev),models

.PHONY: demo test test-draws test-models test-versions lint bench screenshot constraints

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.dev
	$(BIN)/pytest -n 2

test-draws: $(VENV)/.dev
	NANWATCH_DRAWS=300 $(BIN)/pytest -n 2 -k "test_drawn or a_fault_planted or wherever_one_rank_fails or reported_as_skipped_left"

test-models: $(VENV)/.models
	$(BIN)/pytest -m download tests

bench: $(VENV)/.dev
	for workload in small tiny300 transformer convnet distilgpt2; do \
		$(BIN)/python benchmarks/step_time.py $$workload $(STEPS) || exit; \
	done
	$(BIN)/python benchmarks/hf_trainer.py transformer $(STEPS)
	$(BIN)/python benchmarks/repair.py $(STEPS)
	$(BIN)/python benchmarks/simulated_device.py tiny300 transformer
	$(BIN)/python benchmarks/counts.py tiny300
	$(BIN)/python benchmarks/memory_and_diagnosis.py distilgpt2
	$(BIN)/python benchmarks/long_run.py
	$(BIN)/python benchmarks/drawn_runs.py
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
	nice $(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# A local tag such as +cpu is not on PyPI. An older Python may lack these releases, and gets only the pin of torch.
constraints: $(VENV)/.models
	$(BIN)/python -m pip list --format=freeze --exclude lightning-nanwatch --exclude pip > $(VENV)/installed.txt
	echo '# What CI installs. To change it, upgrade in the environment, then run `make test constraints`.' > constraints.txt
	echo '# For development only. The package itself has no upper pins.' >> constraints.txt
	python=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())') && \
		sed -e 's/+.*//' -e "/^torch==/!s/$$/; python_version >= '$$python'/" $(VENV)/installed.txt >> constraints.txt
	touch $(VENV)/.dev $(VENV)/.models

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev $(VENV)/.models: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt torch -e ".[$(EXTRAS_$*)]"
	touch $@
