PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Most tests wait for real threads, sockets and processes, so the workers outnumber the cores.
# They start many interpreters, each of which would compile everything anew without bytecode files.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 6 --dist loadgroup
TEST_REQUIREMENTS := tests/requirements.txt $(wildcard tests/*/requirements.txt)

.PHONY: demo gateway test test-core test-uvloop test-agents test-frameworks lint format docs bench bench-gateways soak clean

demo: $(VENV)/.demo
	@$(BIN)/python examples/demo.py

gateway: $(VENV)/.gateway
	@$(BIN)/python -m examples.gateway

test: $(VENV)/.tests
	$(PYTEST) --ignore tests/agents

# Leaves out the groups that import the SDKs, the examples, and what mostly waits for leases.
test-core: $(VENV)/.tests
	$(PYTEST) -m 'not soak and not xdist_group' \
		$(addprefix --ignore tests/,agents examples sharing test_package.py)

test-uvloop: $(VENV)/.tests
	$(PYTEST) --ignore tests/agents --uvloop

test-agents: $(VENV)/.tests
	bash tests/agents/install_cli_agents.sh
	sh tests/agents/install_venv.sh hermes hermes-agent==0.19.0
	bash tests/agents/install_llama.sh
	sh benchmarks/gateways/install.sh
	$(BIN)/python -m pytest tests/agents

test-frameworks: $(VENV)/.tests
	bash tests/agents/install_frameworks.sh
	$(BIN)/python -m pytest -v tests/agents/framework_trials.py

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache --no-logo

format: $(VENV)/.tests
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.docs
	$(BIN)/python -m mkdocs build --strict

bench: $(VENV)/.bench
	@$(BIN)/python -m benchmarks $(ARGS)

bench-gateways: $(VENV)/.package
	sh benchmarks/gateways/install.sh
	@$(BIN)/python -m benchmarks.gateways $(ARGS)

soak: $(VENV)/.tests
	$(PYTEST) --ignore tests/agents -m soak -n 2
	@$(BIN)/python -m benchmarks.soak $(ARGS)

clean:
	rm -rf $(VENV) .agents .hypothesis .mypy_cache .pytest_cache .ruff_cache dist site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

# aiogram's upper bound on pydantic would hold every other test to an older one.
$(VENV)/.aiogram: | $(BIN)/python
	$(INSTALL) --no-deps 'aiogram>=3.31,<4'
	@touch $@

$(VENV)/.tests: $(VENV)/.aiogram
$(VENV)/.demo: examples/requirements.txt
$(VENV)/.gateway: examples/gateway/requirements.txt
$(VENV)/.docs: docs/requirements.txt
$(VENV)/.bench: benchmarks/requirements.txt
$(VENV)/.tests: examples/requirements.txt examples/gateway/requirements.txt $(TEST_REQUIREMENTS)
$(addprefix $(VENV)/.,demo gateway docs bench tests): $(VENV)/.package
	$(INSTALL) $(addprefix -r ,$(filter %.txt,$^))
	@touch $@
