# Each target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= --editable .
WORKERS ?= 5
OLDEST := $(VENV)/oldest

.PHONY: demo test test-oldest quick lint bench lock compiled

demo: $(VENV)/.product
	$(BIN)/teamster run --file examples/stdlib/pipeline.py --backend local
	@cat examples/stdlib/report.md

# Most tests wait for jobs rather than compute, so more run at once than there are cores.
test: $(VENV)/.tools compiled
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup $(TESTS)

# Plain Dask, teamster.jobqueue and a few tasks and pipelines, on the oldest release of Dask that we accept.
test-oldest: $(OLDEST)/.tools
	$(OLDEST)/bin/pytest --numprocesses 2 -p no:cacheprovider tests/engine tests/jobqueue tests/worker/test_nanny.py

quick: $(VENV)/.tools
	$(BIN)/pytest --numprocesses 2 --quiet -m quick $(TESTS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.tools compiled
	$(BIN)/python benchmarks/run.py $(CASES)

# Where PYTHONDONTWRITEBYTECODE is set, each driver, worker and slot would compile an editable install anew.
compiled: $(VENV)/.product
	$(BIN)/python -m compileall -q src

lock: $(VENV)/.tools
	$(BIN)/uv pip compile --quiet pyproject.toml --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements.lock
	$(BIN)/uv pip compile --quiet pyproject.toml --group oldest --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements-oldest.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Teamster needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

# Compiled ahead, because every worker and slot is a new process.
$(VENV)/.product: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(VENV) --compile-bytecode --constraint requirements.lock $(INSTALL)
	@touch $@

$(VENV)/.tools: $(VENV)/.product
	$(BIN)/uv pip install --quiet --python $(VENV) --compile-bytecode --requirement requirements.lock
	@touch $@

$(OLDEST)/.tools: pyproject.toml requirements-oldest.lock | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) --compile-bytecode --requirement requirements-oldest.lock $(INSTALL)
	@touch $@
