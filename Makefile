PYTHON ?= python3
SEED ?= 0
RUN ?= runs/demo-$(SEED)
BIN := .venv/bin
PACKAGES := $(patsubst %/pyproject.toml,%,$(wildcard core/pyproject.toml */*/pyproject.toml))

.PHONY: setup demo test test-install lint

setup: .venv/installed

.venv/installed: requirements-dev.txt $(addsuffix /pyproject.toml,$(PACKAGES))
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("AGL needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt $(addprefix -e ./,$(PACKAGES))
	@touch $@

demo: setup
	$(BIN)/python examples/sql/train.py --seed $(SEED) --run $(RUN)

test: setup
	$(BIN)/python -m pytest -m "not install"

# Builds two new environments from the committed tree, which takes minutes.
test-install: setup
	$(BIN)/python -m pytest -m install

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
