PYTHON ?= python3
BIN := .venv/bin

# uv doesn't read pip's settings.
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
export UV_COMPILE_BYTECODE := 1
# Or each of the tests' many processes would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
ifeq ($(UV_FIND_LINKS),)
unexport UV_FIND_LINKS
endif
ifdef PIP_INDEX_URL
export UV_DEFAULT_INDEX ?= $(PIP_INDEX_URL)
endif
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python -r stacks/t527.txt

.PHONY: demo test test-slow lint docs sweep gpu

demo: .venv/for-demo
	$(BIN)/python examples/demo.py

test: .venv/for-tests
	$(BIN)/python -m pytest -q -n 3 --dist worksteal -m "not engines and not slow"

test-slow: .venv/for-tests
	$(BIN)/python -m pytest -q -n 3 --dist worksteal -m "slow and not engines"

lint: .venv/for-checks
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/for-checks
	$(BIN)/sphinx-build -q -W --keep-going docs build/docs

sweep: .venv/for-tests
	$(BIN)/python stacks/sweep.py

# With the Python that is already there. PARTS may name some of: tests fast prompts guards.
gpu:
	$(PYTHON) -m benchmarks.gpu $(PARTS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/for-demo: setup.cfg stacks/t527.txt | $(BIN)/uv
	$(INSTALL) -e ".[plot]"
	touch $@

.venv/for-tests: setup.cfg stacks/t527.txt | $(BIN)/uv
	$(INSTALL) -e ".[test,trackers]"
	touch $@

.venv/for-checks: .venv/for-tests
	$(INSTALL) import-linter mypy ruff sphinx tox tox-uv types-PyYAML
	touch $@
