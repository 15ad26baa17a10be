PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Most tests wait for real threads, sockets and processes, so they outnumber the cores.
PYTEST := $(BIN)/python -m pytest -n 4 --dist worksteal

.PHONY: demo test test-uvloop lint format clean

demo: $(VENV)/.examples
	@$(BIN)/python examples/demo.py

test: $(VENV)/.tests
	$(PYTEST)

test-uvloop: $(VENV)/.tests
	$(PYTEST) --uvloop

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

format: $(VENV)/.tests
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) .hypothesis .mypy_cache .pytest_cache .ruff_cache dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples: pyproject.toml examples/requirements.txt | $(BIN)/python
	$(INSTALL) -e . -r examples/requirements.txt
	@touch $@

$(VENV)/.tests: $(VENV)/.examples tests/requirements.txt
	$(INSTALL) -r tests/requirements.txt
	@touch $@
