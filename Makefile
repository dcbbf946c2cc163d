PYTHON ?= python3
BIN := .venv/bin
# uv finds or downloads the interpreter that .python-version names. Any Python can install uv.
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

KERNELS := models.ckks.backends.cpu models.laftr.trainer tasks.explainability.tsne_gradient \
	tasks.explainability.hybrid_kernels

.PHONY: install demo test test-slow test-all lint docs

install: .venv/installed

demo: install
	$(BIN)/fairveil demo

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any warning fails the build, and a broken link or anchor is a warning.
docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs
	@echo "Open build/docs/index.html"

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/created: .python-version | $(filter .uv/%,$(UV))
	$(UV) venv --quiet --clear --seed .venv
	touch $@

.venv/installed: pyproject.toml .venv/created
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable '.[dev]' --group docs
	$(BIN)/python -c '$(KERNELS:%=import fairveil.%;)'  # caches them
	touch $@
